"""The `pyproject.toml` of the thin Flower app, made from the config so that they cannot drift."""

import textwrap

import tomli_w

from bridge_flower.runtime.config.keys import FIELDS, Config
from bridge_flower.runtime.config.reading import changed_keys

_BUNDLED = "Made by `make generated` from the package's keys. Override them with `flwr run -c`."
_USERS = (
    "Run it by `bridge-flower run` or `flwr run`, with this folder's path. Give files by their\n"
    "# full paths: `flwr run` does not start from your working directory."
)
_HEAD = """\
# {remark}

[project]
name = "{name}"
version = "1.0.0"
license = "Apache-2.0"
description = "Byzantine-resilient decentralised learning"
# The components come from the installed bridge-flower. Flower would install a dependency anew
# for every run.
dependencies = []

[tool.flwr.app]
publisher = "bridge-flower"
fab-include = {files}

[tool.flwr.app.components]
serverapp = "bridge_flower.flower.app.server_app:app"
clientapp = "bridge_flower.flower.app.client_app:app"

[tool.flwr.app.config]
"""


def pyproject_text(config: Config, name: str = "") -> str:
    """Return the text of an app that declares every key, with these values as its defaults.

    With a name it is a user's own, which has code to bundle, and its changed keys first.
    """
    keys = changed_keys(config.keys()) | config.keys() if name else config.keys()
    entries = [
        textwrap.fill(
            str(FIELDS[key].description), 100, initial_indent="# ", subsequent_indent="# "
        )
        + "\n"
        + tomli_w.dumps({key: value})
        for key, value in keys.items()
    ]
    head = _HEAD.format(
        remark=_USERS if name else _BUNDLED,
        name=name or "bridge-simulation",
        files='["pyproject.toml", "**/*.py"]' if name else '["pyproject.toml"]',
    )
    return head + "".join(entries)
