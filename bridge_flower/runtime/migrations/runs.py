"""A stored run's identity, summary and checkpoint.

Checkpoints hold the identity, and cells and peers are named by a digest of it. A removed method has
the entry that it had in format 1, such as `robust`. Its successor has a version beside that.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from bridge_flower.algorithms.robust import RobustGossip
from bridge_flower.common import ConfigError, State
from bridge_flower.rules import Robust
from bridge_flower.runtime.migrations.keys import IN_FORMAT_1, announce, true_names

Identity = Mapping[str, Any]
PathForms = Mapping[tuple[str, str], set[str]]

_BEGUN_UNDER = "begun_under"
"""The entry of a summary that names the removed methods which made the run's first rounds."""

_VERSIONS = {"algorithm": "algorithm-version", "detect": "detector-version"}
_PATH_KEYS = ("dataset", "app", "task", "partition", "algorithm", "attack", "trusted")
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
    former = true_names(keys)
    return {name: 2 for key, name in _VERSIONS.items() if former.get(key) != keys.get(key)}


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


def replaced(stored: Identity, wanted: Identity) -> list[str]:
    """Return today's name of each method that takes the place of a removed one in a stored run."""
    names = {"algorithm": "robust", "detect": wanted.get("detect", "")}
    added = wanted.keys() - stored.keys() if stored else set()
    return [names[key] for key, version in _VERSIONS.items() if version in added]


def continued(folder: Path, stored: Identity, wanted: Identity) -> str:
    """Return the removed methods under which a run began, if any, and say that it goes on."""
    successors = replaced(stored, wanted)
    if removed := " and ".join(IN_FORMAT_1[name] for name in successors):
        announce(
            f"The run in {folder} began under {removed}, which this release no longer has. "
            f"It goes on from its models under {' and '.join(successors)}."
        )
    return removed


def origin(folder: Path, summary: Mapping[str, Any], wanted: Identity) -> dict[str, str]:
    """Return what a run's summary must go on saying, once it is written anew."""
    removed = continued(folder, summary.get("identity", {}), wanted) or summary.get(_BEGUN_UNDER)
    return {_BEGUN_UNDER: removed} if removed else {}


def origin_notes(summary: Mapping[str, Any]) -> list[str]:
    removed = summary.get(_BEGUN_UNDER)
    return [f"The run's first rounds were under {removed}, since removed."] if removed else []


def model_round_in(summary: Mapping[str, Any]) -> object:
    """A device used to write its model only at the end, and not to say of which round it is."""
    finished = summary.get("status") in ("completed", "diverged")
    return summary.get("model_round", summary.get("rounds") if finished else None)


def refuse_mixed_search(folder: Path, stored: Identity, wanted: Identity) -> None:
    if successors := replaced(stored, wanted):
        raise ConfigError(
            f"The search in {folder} tried its scales against {IN_FORMAT_1[successors[0]]}, which "
            f"has been removed. Start a new search against {successors[0]}, with another out."
        )


def current_state(state: State, identity: Identity) -> State:
    """`robust-v1` kept a trail of the model. `robust` finds its axes and its step anew."""
    if identity.get("algorithm") != "robust" or _VERSIONS["algorithm"] in identity:
        return state
    kept = {name: entry for name, entry in state.items() if name != "trail"}
    return {"axes": np.zeros(0, np.float32), "step": np.zeros_like(state["w"])} | kept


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
