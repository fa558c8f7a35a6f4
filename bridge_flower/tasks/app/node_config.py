"""The `context.node_config` of an app's clients, written as for a SuperNode's `--node-config`."""

import linecache
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bridge_flower.common import ConfigError

EXAMPLE = "node-config=\"dataset-path='data/part_{node}'\""

_NUMBER = re.compile(r"\{node(\+\d{1,9})?(?::(0\d)d?)?\}")
"""As in `{node}`, `{node+1}` and `{node:03}`."""
_QUOTED_PATH = re.compile(r"""(?<==')[^']*/[^']*(?=')|(?<==")[^"]*/[^"]*(?=")""")


def numbered(text: str, node: int) -> str:
    return _NUMBER.sub(lambda found: format(node + int(found[1] or 0), found[2] or ""), text)


def with_whole_paths(text: str, app: str) -> str:
    """Find the relative paths from here, or else from the app's folder, so that a run can move.

    A value is taken for a path if it has a slash, and names something that exists for node 0.
    """

    def whole(path: str) -> str:
        for base in (Path.cwd(), app):
            place = f"{Path(base, path)}{'/' * path.endswith('/')}"
            with suppress(OSError):  # it is no path
                if Path(numbered(place, 0)).exists() and not {"'", '"', "\\"} & set(place):
                    return place
        return path

    if text.endswith(".toml"):
        return whole(text)
    return _QUOTED_PATH.sub(lambda found: whole(found[0]), text)


@contextmanager
def naming_missing_keys(node_config: Mapping[str, Any]) -> Iterator[None]:
    """Say how to give a key that the app reads. It gets a plain dict, as OmegaConf demands."""
    try:
        yield
    except KeyError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        at = traceback.extract_tb(error.__traceback__)[-1]
        code = linecache.getline(at.filename, at.lineno or 0).encode()[at.colno :]
        indexed = code.decode(errors="replace").partition("[")[0]
        if not (indexed.endswith("node_config") or frame.f_locals.get(indexed) is node_config):
            raise
        raise ConfigError(
            f"The app reads {error!s:.60} from its node_config, which lacks it. Give it as in "
            f"{EXAMPLE}, where {{node}} is each node's number. A peer takes --node-config."
        ) from None
