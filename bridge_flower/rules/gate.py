"""The weights of `RobustV1`. Compiled, since on a few dozen numbers NumPy's calls are the cost."""

import math

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.common.compiling import compiled

FADE_RADII = 4.0
"""A neighbour's weight fades out beyond so many radii from the centre."""
FADE_OFFSETS = 2.0
"""It also fades out beyond so many times the usual offset along the model itself..."""
LEAST_OFFSET_LIMIT = 0.15
"""...unless that offset is under this share of the radius, as even a neglected class's is."""

_NEGLIGIBLE, _TINY, _VAST = 1e-6, 1e-30, 1e150


@compiled
def gate(products: Vector, b: int) -> Vector:
    """Return the weights of the neighbours, the node's own vector w, and its drift.

    `products` is `Stack.inner_products` of the neighbours and then the node, about their centre,
    with w and the drift as the two directions.
    """
    n = len(products) - 2
    ww, wd, dd = products[n + 1]
    # The axes are `first` w and `second` (drift − overlap w). One that is not there is zero.
    first = 1 / math.sqrt(ww) if _TINY < ww < np.inf else 0.0
    overlap = wd * first * first if first else 0.0
    rest = dd - overlap * wd
    second = 1 / math.sqrt(rest) if max(_TINY, 1e-3 * dd) < rest < np.inf else 0.0

    distances, along_model, along_drift = np.empty(n + 1), np.empty(n + 1), np.empty(n + 1)
    for i in range(n + 1):
        zz, zw, zd = products[i]
        distances[i] = _bounded(math.sqrt(zz))
        along_model[i] = _bounded(first * zw) if first else 0
        along_drift[i] = _bounded(second * (zd - overlap * zw)) if second else 0
    radius = _largest(distances, n, b + 1)
    _centre(along_model)
    _centre(along_drift)

    # An offset is judged after clipping: an honest outlier's grows only with its distance.
    clipped = np.empty(n)
    for i in range(n):
        clipped[i] = along_model[i] * _share(radius, distances[i])
    limit = max(FADE_OFFSETS * _largest(clipped, n, b + 1), LEAST_OFFSET_LIMIT * radius)
    weights, total = np.zeros(n + 2), 1.0
    for i in range(n):
        fading = _share(FADE_RADII * radius, distances[i]) * _share(limit, abs(clipped[i]))
        weight = _share(radius, distances[i]) * fading**3
        if weight > _NEGLIGIBLE and distances[i] < _VAST:
            weights[i], total = weight, total + weight

    drift_weight = second * _clipping_change(along_drift, weights, b)
    weights[n] = 1 + first * _clipping_change(along_model, weights, b) - overlap * drift_weight
    weights[n + 1] = drift_weight
    for i in range(n + 2):
        weights[i] /= total
    return weights


@compiled
def _bounded(value: float) -> float:
    return value if abs(value) < _VAST else _VAST


@compiled
def _share(limit: float, value: float) -> float:
    return limit / value if value > limit else 1.0


@compiled
def _largest(values: Vector, count: int, rank: int) -> float:
    """Return the `rank`-th largest magnitude among the first `count` values."""
    return float(np.sort(np.abs(values[:count]))[count - rank])


@compiled
def _centre(values: Vector) -> None:
    ranked = np.sort(values)
    median = (ranked[len(values) // 2] + ranked[(len(values) - 1) // 2]) / 2
    for i in range(len(values)):
        values[i] -= median


@compiled
def _clipping_change(offsets: Vector, weights: Vector, b: int) -> float:
    """Return what clipping the offsets to the (b + 1)-th largest adds to their weighted sum."""
    limit, change = _largest(offsets, len(offsets) - 1, b + 1), 0.0
    for i in range(len(offsets) - 1):
        change += weights[i] * (min(max(offsets[i], -limit), limit) - offsets[i])
    return change
