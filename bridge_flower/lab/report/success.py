"""A backdoor's success over the seeds, always with its baseline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from bridge_flower.lab.report.entry import Entry
from bridge_flower.lab.report.measures import ACCURACY
from bridge_flower.lab.report.panels import Series
from bridge_flower.lab.table import NONE
from bridge_flower.runtime.results.backdoor.figures import NOT_TESTED


@dataclass(frozen=True)
class Success:
    success: Entry
    baseline: Entry
    excess: Entry
    """How far the one is above the other. The worst attack has the most."""

    @classmethod
    def of(cls, series: Series | None, before_repair: bool = False) -> Self:
        """Each seed counts with its backdoor and its scale that are most above the baseline."""
        runs = series.measured if series else []
        worst = {run: run.backdoor(before_repair) for run in runs}

        def entry(name: str) -> Entry:
            return Entry.of(series, ACCURACY, lambda run: getattr(worst[run], name, None))

        found = cls(entry("success"), entry("baseline"), entry("excess"))
        if any(backdoor and backdoor.no_baseline for backdoor in worst.values()):
            excess = replace(Entry.lacking(), value=found.excess.value)
            found = cls(found.success, Entry.lacking(NONE), excess)
        if all(backdoor.tested for run in runs for backdoor in run.backdoors()):
            return found
        partly = found.success.marked(after="‡")
        return replace(found, success=partly if found.is_known else Entry.lacking(NOT_TESTED))

    @classmethod
    def worst(cls, each: Sequence[Self]) -> tuple[int, Self]:
        """Return it with its place. It is a lower bound if some attack has no result."""
        place = max(range(len(each)), key=lambda at: each[at]._rank)
        found = each[place]
        bound = "≥ " * (found.is_known and not all(one.is_known for one in each))
        return place, replace(found, success=found.success.marked(bound))

    @property
    def is_known(self) -> bool:
        return not math.isnan(self.excess.value)

    @property
    def _rank(self) -> tuple[float, bool]:
        return self.excess.value if self.is_known else -math.inf, self.success.full == NOT_TESTED
