"""The `pyproject.toml` of the thin Flower app, made from the config so that they cannot drift."""

import textwrap

import tomli_w

from bridge_flower.runtime.config import FIELDS, Config

_HEAD = """\
# Made by `make generated` from bridge_flower/runtime/config.py. Override keys with `flwr run -c`.

[project]
name = "bridge-simulation"
version = "1.0.0"
license = "Apache-2.0"
description = "Byzantine-resilient decentralised learning"
# The components come from the installed bridge-flower. Flower would install a dependency anew
# for every run.
dependencies = []

[tool.flwr.app]
publisher = "bridge-flower"
fab-include = ["pyproject.toml"]

[tool.flwr.app.components]
serverapp = "bridge_flower.flower.app.server_app:app"
clientapp = "bridge_flower.flower.app.client_app:app"

[tool.flwr.app.config]
"""


def app_file(config: Config) -> str:
    """Return the text of an app that declares every key, with these values as its defaults."""
    entries = [
        textwrap.fill(
            str(FIELDS[key].description), 100, initial_indent="# ", subsequent_indent="# "
        )
        + "\n"
        + tomli_w.dumps({key: value})
        for key, value in config.keys().items()
    ]
    return _HEAD + "".join(entries)
