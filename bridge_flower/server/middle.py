"""The middle of some nodes' numbers, which b false ones cannot move out of the honest range."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]


def middle(numbers: Numbers, b: int) -> tuple[Numbers, Numbers, Numbers]:
    """Return the least, the median and the greatest number of each column, past its b extremes.

    There is a row for each node, with NaN where it has no number.
    """
    ranked, count = np.sort(numbers, axis=0), (~np.isnan(numbers)).sum(axis=0)

    def at(place: Any) -> Numbers:
        return np.asarray(np.take_along_axis(ranked, np.asarray(place)[None], axis=0)[0])

    trimmed = np.clip((count - 1) // 2, 0, b)
    with np.errstate(invalid="ignore"):
        median = at((count - 1) // 2) / 2 + at(count // 2) / 2
    return at(trimmed), median, at(count - 1 - trimmed)


def clipped(numbers: Sequence[float] | NDArray[Any], b: int) -> Numbers:
    """Return the nodes' numbers in order, clipped to the middle ones, and without any NaN.

    If those leave so few that most might be Byzantine, the result is one NaN.
    """
    ranked = np.sort(np.asarray(numbers)[~np.isnan(numbers)])
    if len(ranked) < len(numbers) and len(ranked) <= 2 * b:
        return np.array([np.nan])
    low, _, high = middle(ranked, b)
    return np.asarray(ranked.clip(low, high))
