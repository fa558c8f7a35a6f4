"""A stored run's identity, summary and checkpoint.

Checkpoints hold the identity, and cells and peers are named by a digest of it. Every version of a
method has the same entry there, such as `robust`. From the second on, its number is beside that.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from bridge_flower.algorithms.robust import RobustGossip
from bridge_flower.common import ConfigError, State
from bridge_flower.rules import Robust
from bridge_flower.runtime.migrations.keys import (
    FORMAT,
    FORMER_DEFAULTS,
    REMOVED,
    Keys,
    announce,
    true_names,
)

Identity = Mapping[str, Any]
PathForms = Mapping[tuple[str, str], set[str]]

_BEGUN_UNDER = "begun_under"
"""The entry of a summary that names the removed methods which made the run's first rounds."""

_ALGORITHM_VERSION = "algorithm-version"
_VERSIONS = {"algorithm": _ALGORITHM_VERSION, "detect": "detector-version"}
_REMOVED_ENTRIES = "trail", "axes"
"""What `robust-v1` and `robust-v2` kept in a node's state."""
_DROP_IN_STATE = "bridge.state."
_KEYS_FORMAT = "config-format"
_PATH_KEYS = ("dataset", "app", "task", "partition", "algorithm", "attack", "trusted", "trigger")
_USERS_FILE = re.compile(r"[^,+:]*/(?=[^/]+\.py:)")
_DROP_IN_TEXTS = {
    ", exchange=0)": ")",
    '"robust-v1"': '"robust"',
    "rules:RobustV1": "rules:Robust",
    ".robust_v1:RobustV1": ".robust:Robust",
}


def comparable(identity: Identity) -> dict[str, Any]:
    """Return an identity with no versions, since a successor continues a removed method's run.

    Each file is named without its folder, so that the same files elsewhere are the same run.
    """
    return {k: _file_name(k, v) for k, v in identity.items() if k not in _VERSIONS.values()}


def versions(keys: Identity) -> dict[str, int]:
    """Return the entries that set the methods of some keys apart from the removed ones."""
    return {  # the last removed version comes last, and so counts
        name: version + 1
        for key, name in _VERSIONS.items()
        for version in REMOVED
        if true_names(keys, version).get(key) != keys.get(key)
    }


def names_as_run(keys: Keys, identity: Identity) -> dict[str, Any]:
    """Return a stored run's keys with the name of the algorithm that made its results."""
    version = identity.get(_ALGORITHM_VERSION)
    return true_names(keys, version) if isinstance(version, int) else dict(keys)


def listing_versions() -> dict[str, int]:
    """Return the entries by which a sweep's list of cells says what their keys mean."""
    return {_KEYS_FORMAT: FORMAT} | versions({"algorithm": "robust"})


def listed_keys(keys: Keys, listing: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of a cell in a sweep's list, in today's format and under their true names."""
    stored_format = listing.get(_KEYS_FORMAT, 1)
    version = listing.get(_ALGORITHM_VERSION, min(stored_format, 2))
    return true_names(FORMER_DEFAULTS | dict(keys) if stored_format < FORMAT else keys, version)


def drop_in_version(method: object) -> dict[str, Any]:
    """Return what a drop-in's identity says of its method. A chain holds the next as `rule`."""
    if isinstance(method, Robust | RobustGossip):
        return versions({"algorithm": "robust"})
    return drop_in_version(method.rule) if hasattr(method, "rule") else {}


def current_attempt(identity: Identity) -> dict[str, Any]:
    """Return the identity that a drop-in's server has stored, as it is written today."""
    texts = {key: identity[key] for key in ("algorithm", "detector") if key in identity}
    for was, now in _DROP_IN_TEXTS.items():
        texts = {key: text.replace(was, now) for key, text in texts.items()}
    return dict(identity) | texts


def replaced(stored: Identity, wanted: Identity) -> dict[str, str]:
    """Return the name of each removed method of a stored run, by that of its successor."""
    names = {"algorithm": "robust", "detect": wanted.get("detect", "")}
    return {
        names[key]: REMOVED[version][names[key]]
        for key, entry in _VERSIONS.items()
        if stored and (version := stored.get(entry, 1)) in range(1, wanted.get(entry, 1))
    }


def continued(folder: Path, stored: Identity, wanted: Identity) -> str:
    """Return the removed methods under which a run began, if any, and say that it goes on."""
    successors = replaced(stored, wanted)
    if removed := " and ".join(successors.values()):
        announce(
            f"The run in {folder} began under {removed}, which this release no longer has. "
            f"It goes on from its models under {' and '.join(successors)}."
        )
    return removed


def origin(folder: Path, summary: Mapping[str, Any], wanted: Identity) -> dict[str, str]:
    """Return what a run's summary must go on saying, once it is written anew."""
    latest = continued(folder, summary.get("identity", {}), wanted)
    removed = summary.get(_BEGUN_UNDER) or latest
    return {_BEGUN_UNDER: removed} if removed else {}


def origin_notes(summary: Mapping[str, Any]) -> list[str]:
    removed = summary.get(_BEGUN_UNDER)
    return [f"The run's first rounds were under {removed}, since removed."] if removed else []


def model_round_in(summary: Mapping[str, Any]) -> object:
    """A device used to write its model only at the end, and not to say of which round it is."""
    finished = summary.get("status") in ("completed", "diverged")
    return summary.get("model_round", summary.get("rounds") if finished else None)


def refuse_mixed_search(folder: Path, stored: Identity, wanted: Identity) -> None:
    for successor, removed in replaced(stored, wanted).items():
        raise ConfigError(
            f"The search in {folder} tried its scales against {removed}, which "
            f"has been removed. Start a new search against {successor}, with another out."
        )


def current_state(state: State, stored: Identity, wanted: Identity) -> State:
    """Return a state without a removed method's entries. Its host adds those of the successor."""
    if "robust" not in replaced(stored, wanted):
        return state
    # A drop-in's checkpoint also holds the model's arrays, under whatever names they have.
    prefix = _DROP_IN_STATE * any(name.startswith(_DROP_IN_STATE) for name in state)
    gone = {prefix + name for name in _REMOVED_ENTRIES}
    return {name: entry for name, entry in state.items() if name not in gone}


def path_forms(stored: Iterable[Identity]) -> PathForms:
    """Return, by a key and its value in today's form, each form that some identities have."""
    forms = defaultdict(set)
    for identity in stored:
        for key in identity.keys() & _PATH_KEYS:
            forms[key, _file_name(key, identity[key])].add(identity[key])
    return forms


def with_whole_paths(identity: Identity, forms: PathForms) -> Iterator[dict[str, Any]]:
    """Yield what an identity may have been when whole paths went into it."""
    keys = [key for key in _PATH_KEYS if key in identity]
    for paths in product(*(forms.get((key, identity[key]), [identity[key]]) for key in keys)):
        yield {**identity, **dict(zip(keys, paths, strict=True))}


def _file_name(key: str, value: Any) -> Any:
    if key not in _PATH_KEYS or not isinstance(value, str) or "/" not in value:
        return value
    if key in ("algorithm", "attack"):  # either may list several
        return _USERS_FILE.sub("", value)
    if key == "app":  # the digest of its code and config says which it is
        return "."
    # The dot keeps a folder named `mnist` apart from the built-in data set.
    return f"./{Path(value).name}" if Path(value).is_absolute() else value
