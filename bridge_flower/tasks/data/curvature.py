"""How sharply the loss of a linear model bends on some samples, which limits its learning rate."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.tasks.data.samples import Samples

_SAMPLES, _ITERATIONS, _NODES = 1000, 20, 50


class Curvature(NamedTuple):
    """A sample x has a last entry of 1, for the bias."""

    whole: float
    """The largest eigenvalue of the mean of x xᵀ."""
    single: float
    """What one sample adds to a batch: the mean of |x|⁴ over that of |x|². Outliers dominate it."""


def pooled_curvature(samples: Samples, batch: int) -> float:
    """Return that of a typical batch, drawn from all the samples."""
    x = _some(samples, np.arange(len(samples)))
    return float(_top_eigenvalue(x) + np.square(x).sum(axis=1).mean() / batch)


def worst_curvature(samples: Samples, shards: Sequence[Indices]) -> Curvature:
    """Return the largest that any node has. The node with an outlier is far above the others."""
    batches = samples.batches(np.arange(len(samples)))
    rows = (x.reshape(len(x), -1) for x, _ in batches)
    squares = 1 + np.concatenate([np.square(x, dtype=np.float64).sum(axis=1) for x in rows])
    # The mean of |x|² bounds the eigenvalue, so only the nodes where it is largest are tried.
    heaviest = sorted(shards, key=lambda shard: -squares[shard].mean())[:_NODES]
    return Curvature(
        max(_top_eigenvalue(_some(samples, shard)) for shard in heaviest),
        max(float(np.square(squares[shard]).sum() / squares[shard].sum()) for shard in shards),
    )


def _some(samples: Samples, rows: Indices) -> Vector:
    x = samples.take(rows[np.random.default_rng(0).permutation(len(rows))[:_SAMPLES]])[0]
    return np.column_stack([x.reshape(len(x), -1), np.ones(len(x))])


def _top_eigenvalue(x: Vector) -> float:
    direction = np.random.default_rng(0).standard_normal(x.shape[1])
    for _ in range(_ITERATIONS):
        direction = x.T @ (x @ (direction / np.linalg.norm(direction))) / len(x)
    return float(np.linalg.norm(direction))
