"""The versions of the config format, and how a run keeps its meaning from one to the next.

Formats 1 and 2 differ in some names. In format 1, the algorithm `robust` is what is now
`robust-v1`, and the values `rank` and `exclude` of `detect` are `rank-v1` and `exclude-v1`.
Formats 2 and 3 differ in some defaults.
"""

import hashlib
import logging
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from bridge_flower.common import ConfigError, read_toml
from bridge_flower.runtime.config import values

FORMAT = 3

DEMO = {"algorithm": "bridge-t", "byzantine": 2, "attack": "gaussian"}
FORMER_DEFAULTS = DEMO | {"data-format": 1}
"""Those of formats 1 and 2."""

VERSION_KEY = "algorithm-version"
NEW_ROBUST = {VERSION_KEY: 2}
"""What sets the identity of a run of `robust` apart from that of a run of `robust-v1`."""
DETECTOR_KEY = "detector-version"
NEW_DETECTOR = {DETECTOR_KEY: 2}

_RENAMED = {"robust": "robust-v1", "bridge_flower.rules:Robust": "bridge_flower.rules:RobustV1"}
_FORMER = {now: before for before, now in _RENAMED.items()}


def renamed(key: str, value: Any) -> Any:
    """Return today's name for a value of format 1, which may not be valid."""
    if key == "detect" and (mode := values.detect(value)) in ("rank", "exclude"):
        return f"{mode}-v1"
    return _translated(value, _RENAMED) if key == "algorithm" and isinstance(value, str) else value


def all_renamed(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: renamed(key, value) for key, value in keys.items()}


def upgraded(keys: Mapping[str, Any], source: object = "This config") -> dict[str, Any]:
    """Return the keys of one source in today's names. Those with no `format` have them already."""
    if type(version := keys.get("format")) is not int or version != 1:
        return dict(keys)
    if _changes(keys):
        announce(f"{source} has format 1")
    return all_renamed(keys) | {"format": 2}


def with_former_defaults(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return all the keys of a run in today's format, once each source has been `upgraded`."""
    if type(version := keys.get("format")) is not int or version != 2:
        return dict(keys)
    announce_defaults("This config has an earlier format", left_to_defaults(keys))
    return FORMER_DEFAULTS | dict(keys) | {"format": FORMAT}


def left_to_defaults(keys: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the keys that are not given, and whose former default would make a difference."""
    own_data = bool({"/", "."} & set(str(keys.get("dataset")))) and not keys.get("data-schema")
    matter = ["algorithm", "byzantine", *["data-format"] * own_data]
    return tuple(key for key in matter if key not in keys)


def identity_of(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return keys as a run's identity has them.

    Checkpoints hold the identity, and cells and peers are named by a digest of it. So a first form
    keeps the entry that it had in format 1, and today's form has one more.
    """
    identity = dict(keys)
    if algorithm := keys.get("algorithm"):
        is_new = renamed("algorithm", algorithm) != algorithm
        identity |= NEW_ROBUST if is_new else {"algorithm": _translated(algorithm, _FORMER)}
    if mode := keys.get("detect"):
        is_new = renamed("detect", mode) != mode
        identity |= NEW_DETECTOR if is_new else {"detect": mode.removesuffix("-v1")}
    if schema := keys.get("data-schema"):  # by now its content, and not its path
        identity["data-schema"] = hashlib.sha256(schema.encode()).hexdigest()[:16]
    return identity


def begun_in_first_form(folder: Path) -> bool:
    """Whether a folder holds a run that was begun under a name whose meaning has since changed."""
    keys = stored_keys(folder)
    return keys.get("format") == 1 and _changes(keys)


def stored_keys(folder: Path) -> dict[str, Any]:
    """Return the keys of the run in a folder as they were written, or none if they are lost."""
    try:
        return read_toml(folder / "config.toml")
    except ConfigError:
        return {}


@cache  # a file may be read several times
def announce(reason: str) -> None:
    logging.getLogger(__name__).warning(
        "%s, so robust there stands for robust-v1, and detect scores by distance alone. "
        "For today's forms, set format = %d.",
        reason,
        FORMAT,
    )


@cache
def announce_defaults(reason: str, keys: tuple[str, ...]) -> None:
    if kept := " and ".join(f"{key}={FORMER_DEFAULTS[key]}" for key in keys):
        logging.getLogger(__name__).warning(
            "%s, so it keeps %s. For today's defaults, set format = %d.", reason, kept, FORMAT
        )


def _changes(keys: Mapping[str, Any]) -> bool:
    return any(renamed(key, keys.get(key)) != keys.get(key) for key in ("algorithm", "detect"))


def _translated(algorithm: str, names: Mapping[str, str]) -> str:
    return "+".join(names.get(part, part) for part in algorithm.split("+"))
