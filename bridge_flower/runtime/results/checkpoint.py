"""A snapshot on disk: safetensors, with its version, its run and a checksum in the metadata."""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from bridge_flower.common import ConfigError, parse_json
from bridge_flower.common.durable import rename
from bridge_flower.runtime.config.formats import DETECTOR_KEY, FORMER_DEFAULTS, VERSION_KEY
from bridge_flower.runtime.planning.identity import LEFT_OUT, without_folders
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
    """The names of those that a device heard. Earlier releases did not store them."""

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
    checkpoint.adopt()
    return checkpoint.snapshot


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
    if version > FORMAT:
        raise ConfigError(f"{path} has format {version}, which is newer. Upgrade bridge-flower.")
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
    stored, wanted = without_folders(stored), without_folders(wanted)
    return [key for key in {**wanted, **stored} if stored.get(key) != wanted.get(key)]


def check_same_run(path: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    differing = differing_keys(stored, wanted)
    if VERSION_KEY in differing and "algorithm" not in differing:
        was, now = ("robust", "robust-v1") if VERSION_KEY in stored else ("robust-v1", "robust")
        rule = "Robust" if VERSION_KEY in stored else "RobustV1"
        raise ConfigError(
            f"{path} is from a run of {was}, not of {now}. To continue it, write algorithm={was}, "
            f"or {rule}(b) where you give a rule. What earlier releases called robust is robust-v1."
        )
    if differing[:1] == [DETECTOR_KEY] and "detect" in stored:
        mode = stored["detect"] + ("" if DETECTOR_KEY in stored else "-v1")
        raise ConfigError(
            f"{path} is from a run with the other form of the detector. To continue it, write "
            f"detect={mode}. What earlier releases called rank or exclude now ends in -v1."
        )
    if differing:
        key = differing[0]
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
