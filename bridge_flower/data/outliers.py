"""Spikes and heavy tails: where the bulk of a column lies, and whether to clip the rest.

One spike can make up all of a column's deviation. Standardising would then squeeze the other values
to nothing, and leave the spike so large that only a tiny learning rate is stable.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import Vector

REACH = 8
"""The bulk of a column lies within so many of its own deviations from its own mean."""

_RARE = 20
"""At most one value in so many is an outlier."""
_EVIDENCE = 4
"""A χ² with one degree of freedom exceeds it by chance in 1 case of 20."""


class Bulk(NamedTuple):
    low: float
    high: float
    outliers: Literal["none", "clipped", "kept"]
    """What the training rows have beyond it. They are kept if a regression's label follows them.

    With none, a spike may yet come in a later row, so that is clipped too.
    """

    @property
    def deviation(self) -> float:
        return (self.high - self.low) / (2 * REACH)


def bulk_of(column: NDArray[Any], labels: NDArray[Any] | None) -> Bulk | None:
    """Return None if there are too few values to tell. `labels` are those of a regression."""
    present = ~np.isnan(column)
    x = column[present].astype(np.float64)
    if len(x) < _RARE or not (distances := abs(x - np.median(x))).any():
        return None
    # In a column that is nearly constant, the rare other values must stay apart from the rest.
    least = float(np.median(distances[distances > 0]))
    inside = distances <= np.sort(distances)[-1 - len(x) // _RARE]
    while True:
        mean, radius = x[inside].mean(), max(REACH * x[inside].std(), least)
        if not (more := ~inside & (abs(x - mean) <= radius)).any():
            break
        inside |= more
    low, high = float(mean - radius), float(mean + radius)
    if inside.all() and abs(x - mean).max() <= REACH * x.std():
        return Bulk(low, high, "none")
    followed = labels is not None and _follow(labels[present, 0], x, x.clip(low, high))
    return Bulk(low, high, "kept" if followed else "clipped")


def _follow(y: NDArray[Any], x: Vector, clipped: Vector) -> bool:
    """Say whether a line through `x` fits the labels clearly better than one through `clipped`."""
    if y.min() == y.max():
        return False
    whole, cut = (1 - np.corrcoef(each, y)[0, 1] ** 2 for each in (x, clipped))
    return bool(len(y) * (cut - whole) > _EVIDENCE * whole)
