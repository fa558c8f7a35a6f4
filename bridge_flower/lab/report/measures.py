"""What the accuracy columns hold, and how figures over seeds are written."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.lab.report.study import Run
from bridge_flower.runtime.planning.plan import format_score

NOTHING = "–"


@dataclass(frozen=True)
class Metric:
    name: str
    is_share: bool
    """Whether it lies between 0 and 1, and so reads best as a percentage."""
    of_app: bool = False
    """Whether a user's app reports it, under this name and with any range."""

    @property
    def title(self) -> str:
        return self.name if self.of_app else f"Test {self.name}"

    @property
    def label(self) -> str:
        return self.title + " (%)" * self.is_share

    @property
    def scale(self) -> int:
        return 100 if self.is_share else 1

    def text(self, value: float) -> str:
        if self.is_share and math.isfinite(value):
            return f"{100 * value:.1f}"
        return f"{value:.3f}" if abs(value) < 10 else number(value)

    def spread(self, values: Vector) -> str:
        """Return the mean, and the sample standard deviation if there are several values."""
        if len(values) < 2 or not np.isfinite(values).all():
            return self.text(mean(values))
        return f"{self.text(mean(values))} ± {self.text(float(values.std(ddof=1)))}"


ACCURACY, R2 = Metric("accuracy", is_share=True), Metric("R²", is_share=False)
RECALL = Metric("recall", is_share=True)


def metric_of(runs: Iterable[Run]) -> Metric:
    runs = list(runs)
    if name := next(filter(None, (run.app_metric for run in runs)), ""):
        values = (row.accuracy for run in runs for row in run.rows)
        return Metric(name, all(is_share(name, value) for value in values), of_app=True)
    return R2 if any(run.regression for run in runs) else ACCURACY


def is_share(metric: str, value: float) -> bool:
    """Say whether a value is one that the command prints as a percentage."""
    return format_score(metric, value).endswith("%")


def floor_of(runs: Iterable[Run]) -> float:
    """Return where a scale of an app's metric stops, so that one ruined run flattens no others.

    It lies as far below the untrained model as the best result lies above it.
    """
    measured = [run for run in runs if run.rows]
    first = min((run.rows[0].accuracy for run in measured), default=0.0)
    best = max((row.accuracy for run in measured for row in run.rows), default=0.0)
    return first - (best - first or abs(first) or 1)


def mean(values: Vector) -> float:
    return float(values.mean()) if len(values) else math.nan


def number(value: float) -> str:
    return f"{value:.3g}" if math.isfinite(value) else NOTHING
