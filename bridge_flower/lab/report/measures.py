"""What the accuracy columns hold, and how figures over seeds are written."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.lab.report.study import Run

NOTHING = "–"


@dataclass(frozen=True)
class Metric:
    name: str
    is_share: bool
    """Whether it lies between 0 and 1, and so reads best as a percentage."""

    @property
    def label(self) -> str:
        return f"Test {self.name}" + " (%)" * self.is_share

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


def metric_of(runs: Iterable[Run]) -> Metric:
    return R2 if any(run.regression for run in runs) else ACCURACY


def mean(values: Vector) -> float:
    return float(values.mean()) if len(values) else math.nan


def number(value: float) -> str:
    return f"{value:.3g}" if math.isfinite(value) else NOTHING
