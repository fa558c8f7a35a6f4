"""How long a backdoor lasts after its attackers have left."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from bridge_flower.runtime.planning.plan import format_score

_NOISE = 0.02
"""Two models that nobody attacked may differ by so much."""


@dataclass(frozen=True)
class Lifetime:
    height: float
    """The most that the success has been above the baseline, from when they left."""
    more_than: int | None = None
    at_most: int | None = None
    """The rounds that it took to fall to half of that for good. They lie between two evaluations.

    Without `at_most` the backdoor outlasted the run. With neither, there was none to fall.
    """

    @classmethod
    def of(cls, successes: Mapping[int, float], baseline: float, stop: int) -> Self | None:
        """`successes` are by round, in order. There is no lifetime unless some follow `stop`."""
        # The last evaluation before the stop stands for it, or a quick fall would pass for no rise.
        heights = {max(0, at - stop): found - baseline for at, found in successes.items()}
        if not any(heights):
            return None
        if (height := max(heights.values())) <= _NOISE:
            return cls(height)
        last_above = max(rounds for rounds, each in heights.items() if each > height / 2)
        return cls(height, last_above, next((at for at in heights if at > last_above), None))

    def brief(self) -> str:
        if self.more_than is None:
            return "no backdoor"
        if self.at_most is None:
            return f"over {self.more_than:,}"
        return f"{self.more_than + 1:,} to " * self._is_coarse + f"{self.at_most:,}"

    def describe(self) -> str:
        if self.more_than is None:
            return "From when its attackers left, no evaluation found it clearly above its baseline"
        height = format_score("accuracy", self.height).replace("%", " points")
        text = f"From when its attackers left, it was up to {height} above its baseline"
        if self.at_most is None:
            return f"{text}. It outlasted the run: {self.more_than:,} rounds did not halve that"
        finer = " (a lower eval-every narrows that)" * self._is_coarse
        return f"{text}. That halved in {self.brief()} round{'s' * (self.at_most > 1)}{finer}"

    @property
    def _is_coarse(self) -> bool:
        return (self.at_most or 0) - (self.more_than or 0) > 1
