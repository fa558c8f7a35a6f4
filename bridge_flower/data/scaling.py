"""Imputing, clipping and standardising a table, by its training rows.

One spike can make up all of a column's deviation. Standardising would then squeeze the other values
to nothing, and leave the spike so large that only a tiny learning rate is stable. So this finds
where the bulk of a column lies, and whether to clip the rest.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import Mask, Vector
from bridge_flower.data.samples import Dataset, Samples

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


class Moments(NamedTuple):
    """Of each feature, over the cells that are not missing."""

    mean: Vector
    deviation: Vector
    bulks: Mapping[int, Bulk] = {}
    """By the feature's place. If its outliers are clipped, its moments are those after that."""


def moments(values: NDArray[Any]) -> Moments:
    mean, deviation = values.mean(axis=0, dtype=np.float64), values.std(axis=0, dtype=np.float64)
    deviation[values.min(axis=0) == values.max(axis=0)] = 0
    for place in np.flatnonzero(np.isnan(mean)):
        present = values[~np.isnan(values[:, place]), place, None]
        [mean[place]], [deviation[place]] = moments(present)[:2] if len(present) else ([0], [0])
    return Moments(mean, deviation)


def moments_of(data: Dataset, clippable: Mask) -> Moments:
    """Return those of a table's training features, some of which are searched for outliers."""
    x, labels = data.train.inputs, None if data.classes else data.train.labels
    mean, deviation, _ = moments(x)
    bulks = {
        int(at): bulk for at in np.flatnonzero(clippable) if (bulk := bulk_of(x[:, at], labels))
    }
    for at, (low, high, outliers) in bulks.items():
        if outliers == "clipped":
            [mean[at]], [deviation[at]], _ = moments(x[:, [at]].astype(np.float64).clip(low, high))
    return Moments(mean, deviation, bulks)


def scaling_of(x: Moments, numeric: Mask, y: Moments | None) -> dict[str, Vector]:
    """Return what gives the numeric features, and a regression's label, mean 0 and deviation 1."""
    scaling = {
        "x.mean": x.mean * numeric,
        "x.scale": np.where(numeric & (x.deviation > 0), x.deviation, 1),
    }
    if clipped := {place: bulk for place, bulk in x.bulks.items() if bulk.outliers != "kept"}:
        low, high = np.full(len(x.mean), -np.inf), np.full(len(x.mean), np.inf)
        for place, bulk in clipped.items():
            low[place], high[place] = bulk.low, bulk.high
            scaling["x.scale"][place] = scale_of(x.deviation[place], bulk)
        scaling |= {"x.low": low, "x.high": high}
    if y:
        scaling |= {"y.mean": y.mean, "y.scale": np.where(y.deviation > 0, y.deviation, 1)}
    return scaling


def scale_of(deviation: float, bulk: Bulk | None) -> float:
    """A rare flag has a tiny deviation, which would make a spike of it."""
    return max(deviation, bulk.deviation) if bulk and bulk.outliers == "clipped" else deviation


def rescaled(data: Dataset, scaling: Mapping[str, Vector]) -> Dataset:
    """Put `x.fill` in the missing cells, clip and standardise, as far as `scaling` has entries."""

    def scaled(name: str, values: NDArray[Any]) -> NDArray[Any]:
        if f"{name}.fill" in scaling:
            values = np.where(np.isnan(values), scaling[f"{name}.fill"], values)
        if f"{name}.low" in scaling:
            values = values.clip(scaling[f"{name}.low"], scaling[f"{name}.high"])
        if f"{name}.mean" in scaling:
            values = (values - scaling[f"{name}.mean"]) / scaling[f"{name}.scale"]
        return np.asarray(values, np.float32) if values.dtype.kind == "f" else values

    def samples(part: Samples) -> Samples:
        return Samples(scaled("x", part.inputs), scaled("y", part.labels), 1)

    train = samples(data.train)
    test = train if data.test is data.train else samples(data.test)
    return replace(data, train=train, test=test, scaling=scaling)
