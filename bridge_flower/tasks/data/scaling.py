"""Imputing and standardising a table, by the means and deviations of its training rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import Mask, Vector
from bridge_flower.tasks.data.samples import Dataset, Samples


class Moments(NamedTuple):
    """Of each feature, over the cells that are not missing."""

    mean: Vector
    deviation: Vector


def moments(values: NDArray[Any]) -> Moments:
    mean, deviation = values.mean(axis=0, dtype=np.float64), values.std(axis=0, dtype=np.float64)
    deviation[values.min(axis=0) == values.max(axis=0)] = 0
    for place in np.flatnonzero(np.isnan(mean)):
        present = values[~np.isnan(values[:, place]), place, None]
        [mean[place]], [deviation[place]] = moments(present) if len(present) else ([0], [0])
    return Moments(mean, deviation)


def scaling_of(x: Moments, numeric: Mask, y: Moments | None) -> dict[str, Vector]:
    """Return what gives the numeric features, and a regression's label, mean 0 and deviation 1."""
    scaling = {
        "x.mean": x.mean * numeric,
        "x.scale": np.where(numeric & (x.deviation > 0), x.deviation, 1),
    }
    if y:
        scaling |= {"y.mean": y.mean, "y.scale": np.where(y.deviation > 0, y.deviation, 1)}
    return scaling


def rescaled(data: Dataset, scaling: dict[str, Vector]) -> Dataset:
    """Put `x.fill` in the missing cells, and standardise, as far as `scaling` has entries."""

    def scaled(name: str, values: NDArray[Any]) -> NDArray[Any]:
        if f"{name}.fill" in scaling:
            values = np.where(np.isnan(values), scaling[f"{name}.fill"], values)
        if f"{name}.mean" in scaling:
            values = (values - scaling[f"{name}.mean"]) / scaling[f"{name}.scale"]
        return np.asarray(values, np.float32) if values.dtype.kind == "f" else values

    def samples(part: Samples) -> Samples:
        return Samples(scaled("x", part.inputs), scaled("y", part.labels), 1)

    train = samples(data.train)
    test = train if data.test is data.train else samples(data.test)
    return replace(data, train=train, test=test, scaling=scaling)
