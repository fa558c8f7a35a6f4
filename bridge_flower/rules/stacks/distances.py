"""The squared distances among arrays, measured once for all the inboxes that hold a pair.

Subtracting before squaring keeps them accurate near consensus, where a float32 Gram matrix gives
only rounding noise.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.rules.kernels.pairs import LONG, SHORT, key_of, look_up, strips_of

Measure = Callable[[Indices], Vector]
"""From a table of strips to their squared distances."""


@dataclass(frozen=True)
class Distances:
    """Those of some pairs of `total` rows."""

    total: int
    keys: Indices
    squares: Vector

    @classmethod
    def measured(cls, total: int, keys: Indices, measure: Measure) -> Self:
        return cls(total, keys, measure(strips_of(keys, total)))

    def among(self, rows: Indices) -> Vector:
        return look_up(self.keys, self.squares, self.total, rows)


@lru_cache(maxsize=64)
def all_strips(total: int) -> Indices:
    """Return the keys that cover every pair, sorted."""
    long, short = np.nonzero(np.arange(0, total, LONG)[:, None] <= np.arange(0, total, SHORT))
    return np.sort(key_of.py_func(long * LONG, short * SHORT, total))


def strips_within(groups: Sequence[Indices], total: int) -> Indices:
    """Return the keys that cover every pair of rows that are in one group, in any order."""
    from scipy import sparse

    rows, ends = np.concatenate(groups), np.cumsum([0, *map(len, groups)])
    twos, fours = (
        sparse.csr_array((np.ones(len(rows), bool), columns, ends), (len(groups), total))
        for columns in (rows - rows % SHORT, rows - rows % LONG)
    )
    long, short = np.array((fours.T @ twos).nonzero(), np.intp)
    keys: Indices = key_of.py_func(long, short, total)[long <= short]
    return keys
