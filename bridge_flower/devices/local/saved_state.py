"""What a device finds in its folder when it starts: a checkpoint, or failing that its model."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from bridge_flower.common import Clock, ConfigError, Vector
from bridge_flower.common.durable import rename
from bridge_flower.devices.local.carry_over import carried_over, neighbours_in, started_from
from bridge_flower.devices.local.continuation import device_identity, obstacles
from bridge_flower.devices.local.folder import DeviceFolder
from bridge_flower.devices.notices import logger
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.config.reading import stored_keys
from bridge_flower.runtime.host import Host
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
    _check_size(folder, state["w"], host)
    before, now = checkpoint.neighbours, neighbours_in(plan.topology, node)
    unchanged = checkpoint.identity == identity
    if before is None:
        before = _stored_neighbours(folder, number) or (now if unchanged else [])
    if not (unchanged and before == now):
        state = carried_over(state, before, host, plan)
    return replace(snapshot, states={node: state})


def _from_model(folder: DeviceFolder, round: int, host: Host, plan: Plan) -> Snapshot | None:
    if (w := folder.model()) is None:
        logger.warning("%s holds no usable model.", folder.path / MODELS)
        return None
    _check_size(folder, w, host)
    tally = Counter({name: folder.summary().get(name, 0) for name in TALLIES})
    [(node, unused)] = host.snapshot().states.items()  # it has what the task itself keeps
    state = unused | started_from(host, w) | plan.task.state_in(folder.path)
    return Snapshot({node: state}, Clock(round), tally)


def _fits(checkpoint: Checkpoint, host: Host) -> bool:
    [stored], [state] = checkpoint.snapshot.states.values(), host.states.values()
    return len(stored["w"]) == len(state["w"])


def _check_size(folder: RunFolder, w: Vector, host: Host) -> None:
    [state] = host.states.values()
    if len(w) != len(state["w"]):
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
