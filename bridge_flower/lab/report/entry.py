"""One figure of a table: a mean over the seeds, with the marks that qualify it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bridge_flower.lab.report.measures import NOTHING, Metric, mean
from bridge_flower.lab.report.panels import Series
from bridge_flower.lab.report.study import Run


@dataclass(frozen=True)
class Entry:
    value: float
    """The mean over the seeds: NaN if there is none, and lowest of all if it is not a number."""
    brief: str
    full: str
    deviation: float = 0.0
    """Over the seeds."""
    is_final: bool = False
    """Whether all the runs that it stands for have ended."""

    @classmethod
    def of(
        cls, series: Series | None, metric: Metric, figure: Callable[[Run], float | None]
    ) -> Self:
        """`figure` is None for a run that lacks it."""
        runs = series.measured if series else []
        finals = np.array([value for value in map(figure, runs) if value is not None])
        if not (series and len(finals)):
            failed = series and not runs and any(run.status == "failed" for run in series.runs)
            return cls.lacking("failed" if failed else NOTHING)
        is_final = all(run.finished for run in series.runs)
        marks = "†" * series.diverged + "*" * (not is_final)
        value = -math.inf if math.isnan(mean(finals)) else mean(finals)
        deviation = float(finals.std(ddof=1)) if len(finals) > 1 and math.isfinite(value) else 0.0
        texts = metric.text(value) + marks, metric.spread(finals) + marks
        return cls(value, *texts, deviation, is_final)

    @classmethod
    def lacking(cls, text: str = NOTHING) -> Self:
        return cls(math.nan, text, text)

    def marked(self, before: str = "", after: str = "") -> Self:
        return replace(self, brief=before + self.brief + after, full=before + self.full + after)


def lowest(entries: Sequence[Entry]) -> Entry:
    known = [entry for entry in entries if not math.isnan(entry.value)]
    if not known:
        return Entry.lacking()
    worst = min(known, key=lambda entry: entry.value).marked("≤ " * (len(known) < len(entries)))
    return replace(worst, is_final=all(entry.is_final for entry in entries))
