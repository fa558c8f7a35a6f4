"""How many of a federation's attackers can be among the clients that a server has drawn.

A rule that needs over 2b + 1 replies may get a lower b than the tail gives. If more models than a
round's b lie over four median distances from the coordinate-wise median, they are all left out.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bridge_flower.common import Vector, require

RISK = 0.01
"""The chance that any round of a run holds more attackers than it is screened for."""
USUAL_ROUNDS = 400
"""A run of unknown length takes that chance anew in every so many rounds. A chance for the whole of
it would make samples grow without end."""


class Sample(NamedTuple):
    """In a round, `size` of `pool` clients are drawn, each with the same chance."""

    size: int
    pool: int
    number: int
    """Of the round. It counts from 1."""
    rounds: int | None = None
    """How many the run has, if that is known."""

    @property
    def risk(self) -> float:
        """This round's share of `RISK`."""
        return RISK / (self.rounds if self.rounds and self.number <= self.rounds else USUAL_ROUNDS)

    def attackers(self, b: int, risk: float | None = None) -> int:
        """Return the most of b attackers that it holds, but for that chance. It allows for one.

        Replies that go missing change nothing, since they may all be honest.
        """
        if not b or max(self.size, b) >= self.pool:
            return b
        return max(1, int((_tails(self.size, self.pool, b) > (risk or self.risk)).sum()))


@lru_cache(maxsize=1024)
def _tails(size: int, pool: int, b: int) -> Vector:
    """Return the chances that a sample holds at least 1 attacker, at least 2, and so on."""
    require("scipy", "Screening a sample of the nodes")
    from scipy.stats import hypergeom  # it is slow to load, and most runs ask every node

    # On a large pool, `sf` and `pmf` take far longer.
    chances = np.exp(hypergeom.logpmf(np.arange(min(b, size), 0, -1), pool, b, size))
    tails: Vector = chances.cumsum()[::-1]
    return tails
