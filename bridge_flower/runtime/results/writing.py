"""How a run begins and ends in its folder, be it a simulation's, a device's or a server's."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from bridge_flower.common import ConfigError, Vector
from bridge_flower.privacy.accounting import PRIVACY
from bridge_flower.runtime.config.values import ONLY_PEERS_ARE_UNLIMITED
from bridge_flower.runtime.migrations.runs import origin, replaced
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.backdoor.figures import Backdoor
from bridge_flower.runtime.results.checkpoint import PREVIOUS, check_same_run, read_checkpoint
from bridge_flower.runtime.results.findings import findings
from bridge_flower.runtime.results.folder import CONFIG, Result, RunFolder
from bridge_flower.runtime.results.metrics import Row
from bridge_flower.runtime.results.outcome import outcome_of
from bridge_flower.runtime.results.plot import draw_curves
from bridge_flower.runtime.results.recorder import Intervals
from bridge_flower.runtime.results.repairing import drop_unrepaired, repairs_in
from bridge_flower.runtime.results.scores import (
    SCORES,
    Spreads,
    majority_warnings,
    named_by_app,
    spreads,
)
from bridge_flower.runtime.snapshot import Snapshot

Entries = dict[str, Any]
"""Some entries of a summary."""


def intervals_of(plan: Plan) -> Intervals:
    config = plan.config
    if not config.unlimited:
        return Intervals(config.rounds, plan.eval_every, config.checkpoint_every)
    # Fast rounds would wear a disk out over months, so the default is by the clock alone.
    asked = "checkpoint_every" in config.model_fields_set
    checkpoint = config.checkpoint_every if asked else config.rounds
    return Intervals(config.rounds, config.eval_every, checkpoint)


def check_can_run(plan: Plan, folder: RunFolder, identity: Entries) -> None:
    """Refuse a folder in which this run cannot go on."""
    if plan.config.unlimited:
        raise ConfigError(ONLY_PEERS_ARE_UNLIMITED)
    if folder.finished:
        raise ConfigError(f"The run in {folder.path} has ended. A new one needs another out.")
    if stored := folder.summary().get("identity"):
        check_same_run(folder.path, stored, identity)


@contextmanager
def locked(folder: RunFolder, identity: Entries) -> Iterator[Snapshot | None]:
    """Yield the folder's checkpoint, if any, and keep its status true however the block ends."""
    with folder.lock():
        checkpoint = read_checkpoint(folder.path, identity)
        try:
            yield checkpoint
        except BaseException as error:
            folder.record_early_end(error)
            raise


def begin_run(
    plan: Plan, folder: RunFolder, identity: Entries, checkpoint: Snapshot | None = None
) -> list[Row]:
    """Mark the run as running, and return the rows that it has up to its checkpoint."""
    if not (folder.path / CONFIG).exists():
        folder.begin(plan)
    elif replaced(folder.summary().get("identity", {}), identity):
        folder.rewrite_config(plan)
    rows = folder.rewind(checkpoint.clock.round if checkpoint else -1)
    folder.update_summary(**heading(plan, folder, identity), message=None)
    return rows


def heading(plan: Plan, folder: RunFolder, identity: Entries) -> Entries:
    """Return the entries that a summary has from the start."""
    return {
        "status": "running",
        "version": version("bridge-flower"),
        "algorithm": plan.config.algorithm,
        "nodes": plan.config.nodes,
        "byzantine": [plan.topology.names[node] for node in sorted(plan.adversary.faulty)],
        "trusted": plan.task.trusted,
        "warnings": plan.warnings,
        "identity": identity,
        **origin(folder.path, folder.summary(), identity),
    }


def task_entries(
    plan: Plan,
    models: Mapping[int, Vector],
    snapshot: Callable[[], Snapshot],
    scores: Spreads | None,
) -> Entries:
    """Return the entries that need the task. `scores` are the named ones of the last row."""
    entries = findings(plan, models, snapshot) | plan.task.legend
    if plan.config.budget:
        entries[PRIVACY] = plan.task.spent(snapshot().states)
    if plan.task.own_metrics:
        return entries | {"app_metrics": scores or {}, SCORES: named_by_app(scores or {})}
    if scores is None:  # the run was stopped between its last row and its summary
        scores = spreads(plan.task.evaluate(snapshot().states, plan.config.rounds).metrics)
    return entries | {SCORES: scores}


def end_run(
    plan: Plan, folder: RunFolder, rows: list[Row], models: Mapping[int, Vector], entries: Entries
) -> Result:
    """Write the models, the curves and, last of all, the summary of a run that is done."""
    outcome = outcome_of(plan, rows) | entries
    completed = outcome["status"] == "completed"
    if (scores := outcome.pop(SCORES, None)) and completed:
        outcome[SCORES] = scores
        outcome["warnings"] += majority_warnings(rows[-1].accuracy, scores)
    if repairs := repairs_in(outcome):
        outcome["warnings"] += repairs.warnings
    named = by_name(plan, models)
    if not folder.brief:
        folder.write_models(named)
        outcome["warnings"] += _draw(plan, folder, Backdoor(outcome, before_repair=True))
    if not (repairs and repairs.repaired):
        drop_unrepaired(folder)
    folder.sync_metrics()
    folder.update_summary(**outcome)
    if completed:
        with suppress(OSError):
            (folder.path / PREVIOUS).unlink()
    return Result(folder.summary(), named, folder.path)


def by_name(plan: Plan, models: Mapping[int, Vector]) -> dict[Hashable, Vector]:
    return {plan.topology.names[node]: w for node, w in sorted(models.items())}


def _draw(plan: Plan, folder: RunFolder, backdoor: Backdoor) -> list[str]:
    """Draw the curves, and return any warning."""
    if not find_spec("matplotlib"):  # a device goes without
        return []
    path = folder.path / "curves.png"
    try:
        draw_curves(plan, folder.rows(), path, backdoor)
    except Exception as error:  # the training is done, and metrics.csv has the figures
        with suppress(OSError):
            path.unlink()
        return [f"curves.png could not be drawn: {error!r:.200}."]
    return []
