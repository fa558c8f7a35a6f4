"""How sharply the loss of a linear model bends on some samples, which limits its learning rate.

An extreme row counts for less in a linear model's gradient. The limit is four times the squared
length that 90% of the rows stay within, and a row at k times the limit counts 1/k.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.data.samples import Samples, row_weights, squared_lengths

HEADROOM = 4
"""The row limit is so many times the squared length that nine rows in ten stay within."""

_SAMPLES, _ITERATIONS, _NODES = 1000, 20, 50


class Curvature(NamedTuple):
    """A sample x has a last entry of 1, for the bias."""

    whole: float
    """The largest eigenvalue of the mean of x xᵀ."""
    single: float
    """What one sample adds to a batch: the mean of |x|⁴ over that of |x|². Outliers dominate it."""


def row_limit(samples: Samples) -> float:
    """Return a limit for `row_weights` that only outliers exceed. Bytes have none."""
    if samples.white > 1:
        return math.inf
    return HEADROOM * float(np.quantile(_squares(samples), 0.9, method="lower"))


def pooled_curvature(samples: Samples, batch: int, limit: float) -> float:
    """Return that of a typical batch, drawn from all the samples."""
    x = _some(samples, np.arange(len(samples)), limit)
    return float(_top_eigenvalue(x) + np.square(x).sum(axis=1).mean() / batch)


def worst_curvature(samples: Samples, shards: Sequence[Indices], limit: float) -> Curvature:
    """Return the largest that any node has. The node with an outlier is far above the others."""
    squares = np.minimum(_squares(samples), limit)
    # The mean of |x|² bounds the eigenvalue, so only the nodes where it is largest are tried.
    heaviest = sorted(shards, key=lambda shard: -squares[shard].mean())[:_NODES]
    return Curvature(
        max(_top_eigenvalue(_some(samples, shard, limit)) for shard in heaviest),
        max(float(np.square(squares[shard]).sum() / squares[shard].sum()) for shard in shards),
    )


def _squares(samples: Samples) -> Vector:
    batches = samples.batches(np.arange(len(samples)))
    return np.concatenate([squared_lengths(x) for x, _ in batches])


def _some(samples: Samples, rows: Indices, limit: float) -> Vector:
    x = samples.take(rows[np.random.default_rng(0).permutation(len(rows))[:_SAMPLES]])[0]
    with_bias = np.column_stack([x.reshape(len(x), -1), np.ones(len(x))])
    return with_bias * np.sqrt(row_weights(x, limit))[:, None]


def _top_eigenvalue(x: Vector) -> float:
    direction = np.random.default_rng(0).standard_normal(x.shape[1])
    for _ in range(_ITERATIONS):
        direction = x.T @ (x @ (direction / np.linalg.norm(direction))) / len(x)
    return float(np.linalg.norm(direction))
