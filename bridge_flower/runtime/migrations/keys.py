"""The formats of a config, and the methods that have been removed.

An earlier version of a method is a removed method, with a name such as `robust-v2`. Stored results
keep that name. A run that has begun goes on under the successor, and a new one is refused.

In format 1, a name stands for the first version, and in later formats for today's. Formats 2 and 3
differ in some defaults.
"""

import logging
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from bridge_flower.common import ConfigError, read_toml, spelled

Keys = Mapping[str, Any]

FORMAT = 3
FORMER_DEFAULTS = {"algorithm": "bridge-t", "byzantine": 2, "attack": "gaussian", "data-format": 1}
"""Those of formats 1 and 2."""

_RULE = "bridge_flower.rules:Robust"
REMOVED = {
    1: {"robust": "robust-v1", _RULE: f"{_RULE}V1", "rank": "rank-v1", "exclude": "exclude-v1"},
    2: {"robust": "robust-v2", _RULE: f"{_RULE}V2"},
}
"""By version, the removed method that each of today's names stood for."""
_SUCCESSORS = {removed: name for names in REMOVED.values() for name, removed in names.items()}


def refuse_later(source: object, version: int, known: int = FORMAT) -> None:
    if version > known:
        raise ConfigError(
            f"{source} has format {version}, and this release reads up to {known}. "
            "Upgrade bridge-flower."
        )


def upgraded(keys: Keys) -> dict[str, Any]:
    """Return the keys of one source in today's names. Those with no `format` have them already."""
    return true_names(keys) | {"format": 2} if _has_format(keys, 1) else dict(keys)


def true_names(keys: Keys, version: int = 1) -> dict[str, Any]:
    """Return some keys with the names of the methods that they stood for at a version."""
    return _renamed(keys, REMOVED.get(version, {}) | ({"true": "rank-v1"} if version == 1 else {}))


def with_successors(keys: Keys, source: object = None) -> dict[str, Any]:
    """Replace each removed method by its successor. With a `source`, say so."""
    replaced = _renamed(keys, _SUCCESSORS)
    for key in keys if source else ():
        if (was := keys[key]) != (now := replaced[key]):
            announce(f"{source} has {key} = {was!r}, a removed method. It now stands for {now!r}.")
    return replaced


def refuse_removed(keys: Keys) -> None:
    for key, successor in with_successors(keys).items():
        if successor is not keys[key]:
            hint = " In a file with format = 1 that is the first version, so there set format = 2."
            raise ConfigError(f"{key}={keys[key]} has been removed. Write {key}={successor}.{hint}")


def with_former_defaults(keys: Keys) -> dict[str, Any]:
    """Return all the keys of a run in today's format, once each source has been `upgraded`."""
    if not _has_format(keys, 2):
        return dict(keys)
    return former_defaults(keys, "This config has an earlier format") | {**keys, "format": FORMAT}


def former_defaults(keys: Keys, reason: str) -> dict[str, Any]:
    """Return the former default of each key that is not given, and name those that matter."""
    _announce_defaults(reason, _deciding_defaults(keys))
    return {key: value for key, value in FORMER_DEFAULTS.items() if key not in keys}


def has_former_defaults(run: Path) -> bool:
    return _written_keys(run).get("format") in range(1, FORMAT)


def peers_former_defaults(keys: Keys) -> dict[str, Any]:
    """Return what a federation file with no format used to leave unsaid. Nobody attacked there."""
    return {} if "format" in keys else _deciding_defaults({**keys, "byzantine": 0})


def defaults_kept_in(folder: Path, keys: Keys, run_of: Callable[[Keys], str]) -> dict[str, Any]:
    """Return those of `peers_former_defaults` with which a peer began the run in its folder.

    `run_of` gives the name and the digest of the run that some keys stand for.
    """
    kept = peers_former_defaults(keys)
    if "algorithm" in (stored := _written_keys(folder)):
        kept = {key: value for key, value in kept.items() if stored.get(key, value) == value}
    elif kept and not (folder.exists() and run_of({**keys, **kept}) in folder.name):
        kept = {}  # where its config is lost, a folder's name still has the digest
    _announce_defaults(f"The run in {folder} has begun", kept)
    return kept


@cache  # a file may be read several times
def announce(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def _has_format(keys: Keys, version: int) -> bool:
    return type(keys.get("format")) is int and keys["format"] == version


def _renamed(keys: Keys, names: Mapping[str, str]) -> dict[str, Any]:
    """A value may be a chain of names, or a sweep's list, and need not be valid."""

    def renamed(value: Any) -> Any:
        if isinstance(value, list):
            return new if (new := list(map(renamed, value))) != value else value
        parts = str(value).split("+")
        new = [names.get(part) or names.get(spelled(part), part) for part in parts]
        return "+".join(new) if new != parts else value

    return {k: renamed(v) if k in ("algorithm", "detect") else v for k, v in keys.items()}


def _deciding_defaults(keys: Keys) -> dict[str, Any]:
    """Return the former defaults that would make a difference to the keys that are not given."""
    own_data = bool({"/", "."} & set(str(keys.get("dataset")))) and not keys.get("data-schema")
    deciding = ["algorithm", "byzantine", *["data-format"] * own_data]
    return {key: FORMER_DEFAULTS[key] for key in deciding if key not in keys}


def _announce_defaults(reason: str, kept: Keys) -> None:
    if listed := " and ".join(f"{key}={value}" for key, value in kept.items()):
        announce(f"{reason}, so it keeps {listed}. For today's defaults, set format = {FORMAT}.")


def _written_keys(folder: Path) -> dict[str, Any]:
    """Return the keys of the run in a folder as they were written, or none if they are lost."""
    try:
        return read_toml(folder / "config.toml")
    except ConfigError:
        return {}
