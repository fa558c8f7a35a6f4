"""What a device finds in its folder when it starts: a checkpoint, or failing that its model."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from bridge_flower.common import Clock, ConfigError, Vector
from bridge_flower.common.durable import rename
from bridge_flower.data.growth import described
from bridge_flower.devices.local.carry_over import (
    CANNOT_GROW,
    carried_over,
    neighbours_in,
    resized,
    started_from,
)
from bridge_flower.devices.local.continuation import device_identity, obstacles
from bridge_flower.devices.local.folder import DeviceFolder
from bridge_flower.devices.notices import logger
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.config.reading import stored_keys
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.identity import GROWTH
from bridge_flower.runtime.planning.make import plan_without_data
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.checkpoint import (
    NAME,
    PREVIOUS,
    Checkpoint,
    DamagedError,
    check_same_run,
    find_checkpoint,
)
from bridge_flower.runtime.results.folder import MODELS, RunFolder
from bridge_flower.runtime.snapshot import TALLIES, Snapshot
from bridge_flower.tasks.kinds.builtin import BuiltinTask
from bridge_flower.tasks.models.resizing import Resizing, stage_of


def saved_state(folder: DeviceFolder, host: Host, plan: Plan) -> Snapshot | None:
    """Return the latest state in a folder, fitted to a new host. An error changes no file."""
    summary, damaged = folder.summary(), False
    try:
        checkpoint = find_checkpoint(folder.path)
    except DamagedError:
        checkpoint, damaged = None, True
    if checkpoint and checkpoint.snapshot.clock == Clock() and not _fits(checkpoint, host):
        checkpoint = None  # it was stopped before it had learnt anything, on the wrong samples
    snapshot = _from_checkpoint(folder, checkpoint, host, plan) if checkpoint else None
    # A model lacks the rest of the state, so it serves only where no checkpoint can.
    round = folder.model_round or 0
    if not snapshot or folder.finished or not plan.config.checkpoint_every:
        is_later = round > (snapshot.clock.round if snapshot else 0)
        if is_later or summary.get("status") == "diverged":
            snapshot = _from_model(folder, round, host, plan) or snapshot
    if snapshot and snapshot.clock.round > plan.config.rounds:
        raise ConfigError(
            f"The run in {folder.path} is at round {snapshot.clock.round}, past "
            f"rounds={plan.config.rounds}. Raise rounds, or for a new run change run in the file."
        )
    if damaged:
        source = f"the model of round {round}" if snapshot else "round 0"
        logger.warning("%s is damaged, with none before it. Starting from %s.", NAME, source)
    if not folder.finished:
        with suppress(OSError):
            if checkpoint:
                checkpoint.adopt(logger)
            for name in (PREVIOUS, NAME) * damaged:
                if (path := folder.path / name).exists():
                    rename(path, folder.path / f"{NAME}.damaged")
    return snapshot


def check_can_continue(folder: RunFolder, stored: Mapping[str, Any], plan: Plan) -> None:
    keys, wanted = obstacles(stored, plan, folder.summary()), device_identity(plan)
    if keys:
        free = {key: wanted.get(key) for key in {*stored, *wanted} - set(keys)}
        check_same_run(folder.path, {**stored, **free}, wanted)


def _from_checkpoint(folder: RunFolder, checkpoint: Checkpoint, host: Host, plan: Plan) -> Snapshot:
    check_can_continue(folder, checkpoint.identity, plan)
    snapshot = checkpoint.snapshot_for(identity := device_identity(plan))
    [node], [(number, state)] = plan.nodes, snapshot.states.items()
    resizing = _resizing(folder, checkpoint.identity, plan)
    _check_size(folder, state["w"], host, resizing)
    before, now = checkpoint.neighbours, neighbours_in(plan.topology, node)
    unchanged = checkpoint.identity == identity
    if before is None:
        before = _stored_neighbours(folder, number) or (now if unchanged else [])
    if resizing:
        state = resized(state, resizing, host, len(before))
    if not (unchanged and before == now):
        state = carried_over(state, before, host, plan)
    return replace(snapshot, states={node: state})


def _from_model(folder: DeviceFolder, round: int, host: Host, plan: Plan) -> Snapshot | None:
    if (w := folder.model()) is None:
        logger.warning("%s holds no usable model.", folder.path / MODELS)
        return None
    resizing = _resizing(folder, folder.summary().get("identity", {}), plan, len(w))
    _check_size(folder, w, host, resizing)
    w = resizing(w) if resizing else w
    tally = Counter({name: folder.summary().get(name, 0) for name in TALLIES})
    [(node, unused)] = host.snapshot().states.items()  # it has what the task itself keeps
    state = unused | started_from(host, w) | plan.task.state_in(folder.path)
    return Snapshot({node: state}, Clock(round), tally)


def _fits(checkpoint: Checkpoint, host: Host) -> bool:
    [stored], [state] = checkpoint.snapshot.states.values(), host.states.values()
    return len(stored["w"]) == len(state["w"])


def _resizing(
    folder: RunFolder, stored: Mapping[str, Any], plan: Plan, size: int = 0
) -> Resizing | None:
    """Return the way from a stored run's model to a plan's, if the schema has grown since.

    A crash may leave a model and its summary on either side of a growth, so its `size` decides.
    """
    task, has_changed = plan.task, stored.get(GROWTH) != plan.identity.get(GROWTH)
    if not (isinstance(task, BuiltinTask) and (schema := task.schema)):
        if stored and has_changed:
            raise ConfigError(f"The run in {folder.path} began under another schema. {CANNOT_GROW}")
        return None
    added = [(column, value) for column, value in json.loads(stored.get(GROWTH, "[]"))]
    if lost := [each for each in added if each not in schema.added]:
        raise ConfigError(
            f"The model in {folder.path} has gained {described(lost)}, which the schema now lacks, "
            "and a model cannot shrink. Nothing was changed. Give the grown data-schema, or put "
            "the latest roster.json into this node's folder of certificates."
        )
    before, shapes = schema.with_only(added), task.model.shapes
    if size and size != Resizing(before, schema, shapes).layout(before).size:
        before = stage_of(size, shapes, schema) or schema
    return None if before.added == schema.added else Resizing(before, schema, shapes)


def _check_size(folder: RunFolder, w: Vector, host: Host, resizing: Resizing | None) -> None:
    [state] = host.states.values()
    if len(w) != (resizing.layout(resizing.before).size if resizing else len(state["w"])):
        raise ConfigError(
            f"The model in {folder.path} has {len(w):,} parameters, but this node's data and task "
            f"now give one of {len(state['w']):,}. Nothing was changed. Give samples of the "
            "earlier shape, or for a new run change run in the file."
        )


def _stored_neighbours(folder: RunFolder, node: int) -> list[str]:
    """Where a checkpoint does not name them, the run's config gives the graph."""
    try:
        plan = plan_without_data(make_config(stored_keys(folder.path)))
        return neighbours_in(plan.topology, node)
    except (ConfigError, IndexError):
        return []
