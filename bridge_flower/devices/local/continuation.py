"""Which of a peer's folders a run goes on in, after its federation file may have been edited."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from bridge_flower.common import ConfigError, Vector
from bridge_flower.data.datasets import DATASETS
from bridge_flower.devices.local.folder import DeviceFolder
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.devices.notices import logger
from bridge_flower.runtime.planning.identity import GROWTH, LEFT_OUT
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.checkpoint import DamagedError, differing_keys, find_checkpoint
from bridge_flower.runtime.results.folder import METRICS, RunFolder
from bridge_flower.tasks.saved.module_file import read_parts

MEMBERSHIP_KEYS = frozenset(
    {"nodes", "topology", "directed", "edge-probability", "degree", "rewire-probability", "radius"}
    | {"b", "data", "trusted", GROWTH}
)
"""The entries of an identity that say who takes part, and with what samples."""
TUNING_KEYS = frozenset(
    {"rounds", "consensus-steps", "staleness", "compression", "detect-window", "detect-threshold"}
    | {"learning-rate", "schedule", "decay-rounds", "batch-size", "local-samples", "local-steps"}
    | {"optimizer", "momentum", "nesterov", "l1", "weight-decay"}
    | {"byzantine", "faulty-links", "attack", "attack-scale", "attack-start", "attack-stop"}
    | {"trigger", "target", "source"}
    | {"app", "app-config", "app's code and config", "metric"}
)
"""Those that change how a model is trained from now on, but not what its state means."""

Identity = Mapping[str, Any]


def device_identity(plan: Plan) -> dict[str, Any]:
    [node] = plan.nodes
    return plan.identity | plan.start_identity | {"node": str(plan.topology.names[node])}


def obstacles(stored: Identity, plan: Plan, summary: Mapping[str, Any]) -> list[str]:
    """Return the keys whose change keeps a plan from going on with a stored run."""
    wanted, status = device_identity(plan), summary.get("status")
    has_more = plan.config.rounds > summary.get("rounds", 0)
    ended = status == "diverged" or (status == "completed" and not has_more)
    free = MEMBERSHIP_KEYS if ended else MEMBERSHIP_KEYS | TUNING_KEYS
    if "epsilon" in stored and not ended:  # but a model that has learnt without it is not private
        free |= {"epsilon", "delta", "clip-norm", "private-rounds"}
    changed = differing_keys(stored, wanted) if stored else []
    if MEMBERSHIP_KEYS.intersection(changed):  # `auto` follows the samples
        free |= {"learning-rate"}
    if "init-model" not in wanted:  # it has done its work, and may be taken out of the file
        free |= {"init-model"}
    return [key for key in changed if key not in free]


def check_same_form(folder: DeviceFolder, plan: Plan) -> None:
    """With no schema, `dataset` gives the classes, columns and scaling anew at each start."""
    if plan.config.data_schema or not (data := plan.task.data):
        return
    stored, now = folder.summary(), data.legend
    changed = [
        key for key in ("classes", "features") if stored.get(key, now.get(key)) != now.get(key)
    ]
    with suppress(ConfigError):
        if not _is_alike(read_parts(folder.path).scaling, data.scaling):
            changed.append("scaling")
    if changed and _contents(folder)[1]:
        source = "The data" if plan.config.dataset in DATASETS else plan.config.dataset
        raise ConfigError(
            f"{source} has changed, and with it the {changed[0]} by which the model "
            f"in {folder.path} has learnt. Nothing was changed. Put the earlier data back, or "
            "start a new run. Rows that change need a data-schema."
        )


def _is_alike(stored: Mapping[str, Vector], scaling: Mapping[str, Vector]) -> bool:
    pairs = ((was, scaling.get(key, np.zeros(0))) for key, was in stored.items())
    return all(a.shape == b.shape and np.allclose(a, b, 1e-5, 0, equal_nan=True) for a, b in pairs)


def described(keys: Iterable[str], stored: Identity, wanted: Identity) -> str:
    """Say how some keys have changed."""
    texts = []
    digests = {"topology": "the graph", "data": "this node's data", "init-model": "init-model"}
    digests |= {"app's code and config": "the app's code or config", GROWTH: "the schema's growth"}
    for key in keys:
        was, now = (identity.get(key, LEFT_OUT.get(key, "none")) for identity in (stored, wanted))
        texts.append(digests.get(key, f"{key} (from {was} to {now})"))
    return ", ".join(texts)


def peer_folder(settings: DeviceSettings, run: str, node: str, plan: Plan) -> RunFolder:
    """Return the folder in which this peer last learnt, if the plan can go on there, or a new one.

    No folder before that one is ever taken up again.
    """
    folders, unused = _folders(settings, run, node), []
    for _, path in folders:
        folder = DeviceFolder(path.absolute())
        stored, has_learnt = _contents(folder)
        if not (keys := obstacles(stored, plan, folder.summary())):
            if has_learnt:
                return folder
            unused.append(folder)
        elif has_learnt:
            _warn_of_new_start(folder, described(keys, stored, device_identity(plan)), plan)
            break
    if unused:
        return unused[0]
    return settings.folder(f"{run}-{folders[0][0] + 1}" if folders else run, node)


def latest_folder(settings: DeviceSettings, run: str, node: str) -> Path:
    """Return the node's latest folder of this run's name, which need not exist yet."""
    return next((path for _, path in _folders(settings, run, node)), settings.path_of(run, node))


def last_learnt_in(settings: DeviceSettings, run: str, node: str) -> Path | None:
    folders = (path for _, path in _folders(settings, run, node))
    return next((path for path in folders if _contents(DeviceFolder(path))[1]), None)


def _folders(settings: DeviceSettings, run: str, node: str) -> list[tuple[int, Path]]:
    """Return the node's folders of this run's name, under any digest, with the latest first.

    Each new one has a higher number, since a device's clock may be wrong. Among folders with the
    same number, the time decides.
    """
    any_digest = settings.path_of(f"{run.rpartition('-')[0]}-DIGEST", node)
    before, _, after = map(re.escape, any_digest.name.partition("-DIGEST-node-"))
    pattern = re.compile(rf"{before}-[0-9a-f]{{8}}(?:-([0-9]{{1,6}}))?-node-{after}")
    found = [
        (int(match[1] or 1), (path / METRICS).exists() and (path / METRICS).stat().st_mtime, path)
        for path in any_digest.parent.glob("*-node-*")
        if (match := pattern.fullmatch(path.name)) and path.is_dir()
    ]
    return [(number, path) for number, _, path in sorted(found, reverse=True)]


def _contents(folder: DeviceFolder) -> tuple[Identity, bool]:
    """Return the identity of a folder's run, if it has one, and whether it holds any learning."""
    stored = folder.summary().get("identity", {})
    if stored and (folder.finished or folder.model_round):
        return stored, True
    try:
        checkpoint = find_checkpoint(folder.path)
    except DamagedError:
        return stored, True
    if checkpoint is None:
        return stored, False
    return stored or checkpoint.identity, checkpoint.snapshot.clock.round > 0


def _warn_of_new_start(folder: RunFolder, changes: str, plan: Plan) -> None:
    mend = f'To start from that model, set init-model = "{folder.path}".'
    if plan.config.init_model:
        mend = f"It starts from {plan.config.init_model}."
    elif folder.summary().get("status") == "completed":
        mend += " A finished run goes on only if rounds is raised."
    logger.warning(
        "Warning: STARTING AGAIN AT ROUND 0, in a new folder. The run in %s cannot go on after "
        "a change of %s. %s",
        folder.path,
        changes,
        mend,
    )
