"""The keys that decide what a run learns, as checkpoints, sweeps and peers compare them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bridge_flower.data.datasets import DATASETS
from bridge_flower.runtime.config.formats import FORMER_DEFAULTS, identity_of
from bridge_flower.runtime.config.keys import DEFAULTS, OPERATIONAL_KEYS, Config

LEFT_OUT = DEFAULTS.keys() | FORMER_DEFAULTS
"""What a key stands for where an identity lacks it. It stays so when a default changes."""
PATH_KEYS = ("dataset", "app", "task", "partition", "algorithm", "attack")

_USERS_FILE = re.compile(r"[^,+:]*/(?=[^/]+\.py:)")


def identifying_keys(config: Config) -> dict[str, Any]:
    """Usual values are left out, so that a new key changes nothing."""
    ignored = OPERATIONAL_KEYS | {"topology", "init-model"}
    if config.dataset in DATASETS or config.data_schema:  # a schema has its own version
        ignored |= {"data-format"}
    keys = {k: v for k, v in config.keys().items() if k not in ignored and v != LEFT_OUT[k]}
    return without_folders(identity_of(keys))


def without_folders(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Name each file without its folder, so that the same files elsewhere are the same run.

    Earlier releases stored whole paths.
    """
    return {k: _file_name(k, v) if k in PATH_KEYS else v for k, v in identity.items()}


def _file_name(key: str, value: Any) -> Any:
    if not isinstance(value, str) or "/" not in value:
        return value
    if key in ("algorithm", "attack"):  # either may list several
        return _USERS_FILE.sub("", value)
    if key == "app":  # the digest of its code and config says which it is
        return "."
    # The dot keeps a folder named `mnist` apart from the built-in data set.
    return f"./{Path(value).name}" if Path(value).is_absolute() else value
