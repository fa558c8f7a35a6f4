"""The record of a simulation: each host measures its honest nodes, and the reports make one row."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import Packet, Vector
from bridge_flower.common.gpu import download, library_of
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.backdoor.measuring import (
    DIVERGED,
    Control,
    Ending,
    backdoor_entries,
    is_followed,
    successes,
    untested_entries,
)
from bridge_flower.runtime.results.checkpoint import check_same_run, extended, write_checkpoint
from bridge_flower.runtime.results.evaluations import (
    Evaluation,
    OnEvaluation,
    evaluation_of,
    stored_evaluations,
)
from bridge_flower.runtime.results.folder import APP_METRICS, BACKDOOR, Result, RunFolder
from bridge_flower.runtime.results.metrics import Row, Watch
from bridge_flower.runtime.results.outcome import diverged, outcome_of
from bridge_flower.runtime.results.recorder import H, Recorder
from bridge_flower.runtime.results.repairing import (
    AFTER_DIVERGING,
    REPAIR,
    Repaired,
    keep_unrepaired,
    repaired_and_tested,
)
from bridge_flower.runtime.results.scores import Spreads, spreads
from bridge_flower.runtime.results.writing import (
    Entries,
    begin_run,
    check_can_run,
    end_run,
    heading,
    intervals_of,
    locked,
    task_entries,
)
from bridge_flower.runtime.snapshot import TALLIES, Snapshot
from bridge_flower.tasks.base import States
from bridge_flower.tasks.trainer import LEAST_R2


@dataclass(frozen=True)
class Report:
    """Enough of one host's models to give the consensus distance without sending them."""

    losses: Vector
    """Of those nodes that have one."""
    accuracies: Vector
    """One for each node. It is NaN where the node's data cannot give the score."""
    centre: Vector
    scatter: Vector
    """The sum of the squared distances from the centre, as a 0-d array."""
    tally: Vector
    app_metrics: NDArray[np.uint8]
    """`Scores.metrics`, as JSON."""


class SimulationRecorder(Recorder[H]):
    """Records all the nodes of a simulation, in this process or on hosts that can be trusted.

    It takes no checkpoint when it is stopped, since a signal may find only some nodes stepped.
    """

    result: Result
    """Set when the run finishes."""

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        watch: Watch,
        reports: Callable[[H], list[Report]],
        control: Control,
        on_evaluation: OnEvaluation | None = None,
    ) -> None:
        super().__init__(intervals_of(plan))
        self._plan, self._folder, self._watch, self._reports = plan, folder, watch, reports
        self._control, self._identity = control, plan.identity | plan.start_identity
        self.rows: list[Row] = []
        self._scores: Spreads | None = None
        """The named scores of the last row, if this process measured it."""
        self._on_evaluation = on_evaluation
        self._untold: list[Evaluation] = []
        """They wait until an error in `on_evaluation` can lose nothing."""

    @contextmanager
    def recording(self, host: H) -> Iterator[None]:
        with opened(self._plan, self._folder) as (checkpoint, self.rows):
            self._evaluated_round = self.rows[-1].round if self.rows else -1
            if checkpoint:
                host.restore(checkpoint)
                self._saved_round = checkpoint.clock.round
            if self._on_evaluation:
                self._untold = list(stored_evaluations(self._folder))
            yield

    def record(self, host: H, received: Mapping[int, Packet]) -> None:
        super().record(host, received)
        try:
            self._tell()
        except BaseException:
            if self.intervals.checkpoint and host.clock.round > self._saved_round:
                self._save(host)
            raise

    def done(self, host: H) -> bool:
        return super().done(host) or diverged(self.rows)

    def finish(self, host: H) -> None:
        plan, folder = self._plan, self._folder
        entries: Entries = {"seconds": self.seconds}
        snapshot = host.snapshot()
        ending = Ending(snapshot.states)
        if plan.repairs:
            states, repairs = self._repair(snapshot.states)
            entries[REPAIR] = repairs.entry()
            if repairs.repaired:  # their row follows that of the last round
                ending = Ending(ending.trained, states)
                snapshot = replace(snapshot, states=dict(states))
                self._add_row(snapshot.clock.round, [measure(plan, snapshot)])
        models = {node: snapshot.states[node]["w"] for node in plan.task.reported(snapshot.states)}
        if not folder.brief:
            plan.task.save(folder.path, models, snapshot.states)
        scores = folder.app_metrics()[-1]["metrics"] if plan.task.own_metrics else self._scores
        entries |= task_entries(plan, models, lambda: snapshot, scores)
        if diverged(self.rows):
            entries |= untested_entries(plan, DIVERGED)
        else:
            entries |= backdoor_entries(plan, ending, self._control, folder.lines(BACKDOOR))
        self.result = end_run(plan, folder, self.rows, models, entries)
        self._tell()

    def _tell(self) -> None:
        while self._on_evaluation and self._untold:
            self._on_evaluation(self._untold.pop(0))

    def _repair(self, states: States) -> Repaired:
        plan = self._plan
        if outcome_of(plan, self.rows)["status"] != "completed":
            return Repaired(
                states, replace(AFTER_DIVERGING, models=len(plan.task.reported(states)))
            )
        if not self._folder.brief:  # first, in case the repair is killed
            keep_unrepaired(plan, self._folder, states)
        return repaired_and_tested(plan, states)

    def _evaluate(self, host: H) -> None:
        round, reports = host.clock.round, self._reports(host)
        if round and is_followed(self._plan):  # an untrained model may give all samples one class
            found = successes(self._plan, host.snapshot().states)
            self._folder.add_line(BACKDOOR, round, successes=found)
        self._add_row(round, reports)

    def _add_row(self, round: int, reports: list[Report]) -> None:
        self._scores = spreads(s for r in reports for s in json.loads(r.app_metrics.tobytes()))
        if self._plan.task.own_metrics:
            self._folder.add_line(APP_METRICS, round, metrics=self._scores)
        self.rows.append(row := combine(round, reports))
        self._folder.add_row(row)
        if self._on_evaluation:
            repaired = len(self.rows) > 1 and self.rows[-2].round == round
            own = self._scores if self._plan.task.own_metrics else None
            self._untold.append(evaluation_of(row, own, repaired))
        self._watch(row)

    def _save(self, host: H) -> None:
        self._folder.sync_metrics()
        write_checkpoint(self._folder.path, host.snapshot(), self._identity)


@contextmanager
def opened(plan: Plan, folder: RunFolder) -> Iterator[tuple[Snapshot | None, list[Row]]]:
    """Begin a simulation, or resume it, perhaps for more rounds. Yield its checkpoint and rows."""
    identity, summary = plan.identity | plan.start_identity, folder.summary()
    stored = summary.get("identity", {})
    longer = extended(stored, identity)
    if is_extended := stored and longer != stored and summary["status"] != "diverged":
        check_same_run(folder.path, longer, identity)
    else:
        check_can_run(plan, folder, identity)
    plan.check_saved_base(folder.path)
    with locked(folder, identity) as checkpoint:
        if is_extended:
            folder.rewrite_config(plan)
            folder.write_summary(heading(plan, folder, identity))  # without the outcome
        yield checkpoint, begin_run(plan, folder, identity, checkpoint)


def measure(plan: Plan, host: Host | Snapshot) -> Report:
    models = [host.states[node]["w"] for node in plan.task.reported(host.states)]
    losses, accuracies, metrics = plan.task.evaluate(host.states, host.clock.round)
    with np.errstate(all="ignore"):
        like = next(iter(host.states.values()))["w"]
        library = library_of(like)
        centre = sum(models, library.zeros_like(like, dtype=library.float64)) / max(1, len(models))
        scatter = np.array(sum(_squared_norm(w - centre) for w in models), np.float64)
    tally = np.array([host.tally[name] for name in TALLIES])
    text = np.frombuffer(json.dumps(metrics).encode(), np.uint8)
    return Report(losses, accuracies, download(centre), scatter, tally, text)


def combine(round: int, reports: Sequence[Report]) -> Row:
    losses = np.concatenate([report.losses for report in reports])
    accuracies = np.concatenate([report.accuracies for report in reports])
    with np.errstate(all="ignore"):
        sizes = [len(report.accuracies) for report in reports]
        centre = np.average([report.centre for report in reports], 0, sizes)
        scatter = sum(
            report.scatter + size * _squared_norm(report.centre - centre)
            for report, size in zip(reports, sizes, strict=True)
        )
    if not len(accuracies := accuracies[~np.isnan(accuracies)]):
        accuracies = np.array([LEAST_R2])  # nothing speaks for a model that nobody can score
    tally = np.sum([report.tally for report in reports], axis=0).tolist()
    return Row(
        round=round,
        loss=float(losses.mean()) if len(losses) else 0.0,
        accuracy=float(accuracies.mean()),
        accuracy_min=float(accuracies.min()),
        consensus_distance=math.sqrt(scatter / sum(sizes)),
        **dict(zip(TALLIES, tally, strict=True)),
    )


def _squared_norm(vector: Vector) -> float:
    return float((vector * vector).sum())
