"""A snapshot on disk: safetensors, with its version, its run and a checksum in the metadata."""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from bridge_flower.attacks.poison import TRIGGER_VERSION
from bridge_flower.common import ConfigError, parse_json
from bridge_flower.common.durable import rename
from bridge_flower.runtime.migrations.keys import FORMER_DEFAULTS, refuse_later
from bridge_flower.runtime.migrations.runs import comparable, continued, current_state
from bridge_flower.runtime.planning.identity import LEFT_OUT
from bridge_flower.runtime.results.folder import write_tensors
from bridge_flower.runtime.snapshot import Snapshot

FORMAT = 1
NAME, PREVIOUS = "checkpoint.safetensors", "checkpoint.previous.safetensors"

logger = logging.getLogger(__name__)


class DamagedError(ConfigError):
    """A folder has checkpoints, but none that can be read."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    snapshot: Snapshot
    identity: dict[str, Any]
    neighbours: list[str] | None
    """The names of those that a device heard, if they are stored."""

    def snapshot_for(self, identity: Mapping[str, Any]) -> Snapshot:
        """Return the snapshot for a run that goes on under an identity."""
        states = self.snapshot.states.items()
        current = {node: current_state(state, self.identity, identity) for node, state in states}
        return replace(self.snapshot, states=current)

    def adopt(self, log: logging.Logger = logger) -> None:
        """Go on from here. If this is the previous checkpoint, it becomes the latest again."""
        if (latest := self.path.with_name(NAME)) == self.path:
            return
        if latest.exists():
            round = self.snapshot.clock.round
            log.warning("%s is damaged. Using the one before it, of round %d.", latest, round)
        rename(self.path, latest)


def write_checkpoint(
    folder: Path,
    snapshot: Snapshot,
    identity: Mapping[str, Any],
    neighbours: list[str] | None = None,
) -> None:
    arrays, run = snapshot.arrays(), json.dumps(identity)
    if neighbours is not None:
        arrays["neighbours"] = np.frombuffer(json.dumps(neighbours).encode(), np.uint8)
    metadata = {"format": str(FORMAT), "identity": run, "sha256": _checksum(arrays, run)}
    write_tensors(folder / NAME, arrays, metadata, backup=folder / PREVIOUS)


def read_checkpoint(folder: Path, identity: Mapping[str, Any]) -> Snapshot | None:
    """Return the snapshot from which a run goes on, if its folder has one."""
    if (checkpoint := find_checkpoint(folder)) is None:
        return None
    check_same_run(checkpoint.path, extended(checkpoint.identity, identity), identity)
    continued(folder, checkpoint.identity, identity)
    checkpoint.adopt()
    return checkpoint.snapshot_for(identity)


def find_checkpoint(folder: Path) -> Checkpoint | None:
    """Return the latest checkpoint that is whole. Nothing is changed."""
    paths = [folder / name for name in (NAME, PREVIOUS) if (folder / name).exists()]
    for checkpoint in filter(None, map(_read, paths)):
        return checkpoint
    if paths:
        raise DamagedError(
            f"{paths[0]} is damaged{', and so is the one before it' * (len(paths) - 1)}. Restore "
            "it, or delete the checkpoints to start from round 0."
        )
    return None


def _read(path: Path) -> Checkpoint | None:
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        version, run, checksum = int(metadata["format"]), metadata["identity"], metadata["sha256"]
    except (SafetensorError, OSError, KeyError, TypeError, ValueError):
        return None
    refuse_later(path, version, FORMAT)
    if checksum != _checksum(arrays, run):
        return None
    try:
        neighbours = parse_json(arrays["neighbours"].tobytes()) if "neighbours" in arrays else None
        identity = parse_json(run)
    except ValueError:
        return None
    return Checkpoint(path, Snapshot.of(arrays), identity, neighbours)


def extended(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored identity with the `rounds` that are wanted, if those are more."""
    was, now = (keys.get("rounds", LEFT_OUT["rounds"]) for keys in (stored, wanted))
    if not (isinstance(was, int) and isinstance(now, int) and now > was):
        return dict(stored)
    others = {key: value for key, value in stored.items() if key != "rounds"}
    return others | ({"rounds": now} if "rounds" in wanted else {})


def differing_keys(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    stored, wanted = comparable(stored), comparable(wanted)
    return [key for key in {**wanted, **stored} if stored.get(key) != wanted.get(key)]


def check_same_run(path: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for key in differing_keys(stored, wanted):
        if key == TRIGGER_VERSION:
            raise ConfigError(
                f"{path} is from a release whose backdoor had another trigger on such data. "
                "Start the run anew, with another out."
            )
        both = FORMER_DEFAULTS | dict(stored), FORMER_DEFAULTS | dict(wanted)
        was, now = (repr(keys[key]) if key in keys else "the default" for keys in both)
        raise ConfigError(
            f"{path} is from another config: its {key} is {was}, not {now}. "
            "Use the keys that it was run with, or another folder."
        )


def _checksum(arrays: Mapping[str, NDArray[Any]], run: str) -> str:
    digest = hashlib.sha256(run.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.ravel().view("u1").data)
    return digest.hexdigest()
