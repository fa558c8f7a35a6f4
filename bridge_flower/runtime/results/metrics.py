"""What a host measures of its honest nodes, and how the hosts' reports make one row."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import Vector
from bridge_flower.common.gpu import download, library_of
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.snapshot import TALLIES
from bridge_flower.tasks.task import LEAST_R2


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


@dataclass(frozen=True)
class Row:
    """One line of `metrics.csv`. The counts are totals since round 0."""

    round: int
    loss: float
    accuracy: float
    accuracy_min: float
    consensus_distance: float
    bytes_sent: int
    dropped: int
    missing: int
    unscreened: int


def measure(plan: Plan, host: Host) -> Report:
    models = [host.states[node]["w"] for node in plan.reported(host.states)]
    losses, accuracies, metrics = plan.evaluate(host.states, host.clock.round)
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


def named_scores(reports: Sequence[Report]) -> list[dict[str, float]]:
    """Return the named scores of each honest node."""
    return [scores for report in reports for scores in json.loads(report.app_metrics.tobytes())]


def _squared_norm(vector: Vector) -> float:
    return float((vector * vector).sum())
