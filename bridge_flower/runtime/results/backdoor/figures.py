"""What a summary says of each backdoor, and how that is put in words."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from bridge_flower.runtime.planning.plan import format_score
from bridge_flower.runtime.results.backdoor.lifetime import Lifetime

SUCCESS, BASELINE = "backdoor_success", "backdoor_baseline"
UNTESTED, NO_BASELINE = "backdoor_untested", "backdoor_no_baseline"
"""Each is a sentence, and stands only beside a figure that is None."""
BEFORE_REPAIR = "_before_repair"
"""Ends the names of a repaired run's figures as they were when its training ended."""
LIFETIME, BY_ROUND = "backdoor_lifetime", "backdoor_by_round"
"""With `attack-stop`. The second has a pair of the round and the success for each evaluation."""
SEVERAL = "backdoors"
"""With several attacks, a list with each one's `attack` and figures. The summary has the worst."""

NOT_TESTED = "not tested"
_EARLIER = "An earlier release made the run, and measured none."


@dataclass(frozen=True)
class Backdoor:
    entries: Mapping[str, Any]
    """A summary, or a part of one."""
    before_repair: bool = False

    @classmethod
    def all_in(cls, summary: Mapping[str, Any], before_repair: bool = False) -> list[Self]:
        listed = summary.get(SEVERAL, [summary])
        return [cls(entries, before_repair) for entries in listed if SUCCESS in entries]

    @classmethod
    def worst_of(cls, backdoors: Iterable[Self]) -> Self | None:
        """Return the one that is most above its baseline, which is tested if any is."""
        return max(backdoors, key=lambda one: (one.tested, one.excess or 0), default=None)

    @classmethod
    def worst_in(cls, summary: Mapping[str, Any]) -> Self | None:
        return cls.worst_of(cls.all_in(summary))

    @property
    def success(self) -> float | None:
        return self._figure(SUCCESS)

    @property
    def baseline(self) -> float | None:
        return self._figure(BASELINE)

    @property
    def excess(self) -> float | None:
        """How far the success is above the baseline. Without a baseline, all of it counts."""
        return None if self.success is None else self.success - (self.baseline or 0)

    @property
    def tested(self) -> bool:
        return self.success is not None

    @property
    def is_repaired(self) -> bool:
        return SUCCESS + BEFORE_REPAIR in self.entries

    @property
    def lifetime(self) -> Lifetime | None:
        return Lifetime(**found) if (found := self.entries.get(LIFETIME)) else None

    @property
    def by_round(self) -> dict[int, float]:
        return dict(self.entries.get(BY_ROUND, []))

    @property
    def untested(self) -> str:
        """Why there is no success, or nothing."""
        return "" if self.tested else str(self.entries.get(UNTESTED, _EARLIER))

    @property
    def no_baseline(self) -> str:
        """Why a success has no baseline, or nothing."""
        lacks = self.tested and self.baseline is None
        return str(self.entries.get(NO_BASELINE, _EARLIER)) if lacks else ""

    def describe(self) -> str:
        if not self.tested:
            return NOT_TESTED
        success, baseline = (format_score("accuracy", f) for f in (self.success, self.baseline))
        return f"{success} ({'no baseline' if self.no_baseline else f'baseline {baseline}'})"

    def _figure(self, name: str) -> float | None:
        """A run that was not repaired has the same figures before as after."""
        value = self.entries.get(name + BEFORE_REPAIR * (self.before_repair and self.is_repaired))
        if value is None:
            return None
        # An earlier release gave an app's success in the unit of its accuracy.
        largest = max(value, self.entries.get("accuracy", {}).get("mean") or 0)
        return float(value) / (100 if BASELINE not in self.entries and largest > 1 else 1)


def described(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield a line or a few on each backdoor of a run."""
    for backdoor in Backdoor.all_in(summary):
        text = f"success {backdoor.describe()}" if backdoor.tested else NOT_TESTED
        if backdoor.is_repaired:
            text += f"; before the repair {Backdoor(backdoor.entries, True).describe()}"
        if reason := backdoor.untested or backdoor.no_baseline:
            text += f". {reason}"
        yield f"{backdoor.entries['attack']}: {text}" if SEVERAL in summary else text
        if backdoor.lifetime:
            yield backdoor.lifetime.describe()
