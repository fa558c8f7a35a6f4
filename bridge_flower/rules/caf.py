import math
from dataclasses import dataclass

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.rules.base import Pooled
from bridge_flower.rules.stacks.stack import Layers, Stack

_TIE = 1e-5
"""A smaller share of a weight is rounding error. It would keep one of two equal vectors alive."""


@dataclass(frozen=True)
class CAF(Pooled):
    """A weighted mean, whose weights are lowered along the direction of the greatest variance.

    This is the covariance-bound agnostic filter of Allouah, Guerraoui and Stephan (ICML 2025). Each
    of m vectors x, the node's own among them, starts with the weight c = 1. While Σ c > m − 2b:

        μ = the weighted mean
        λ, v = the greatest eigenvalue of the weighted covariance, and its eigenvector
        c ← c (1 − τ / max τ), where τ = (v · (x − μ))², over the vectors with c > 0

    The result is the μ that had the least λ. The eigenvector is exact, and is found from the m × m
    distances, so the cost is about that of `Krum`.

    Args:
        b: The number of Byzantine neighbours to tolerate. A node needs max(1, 2b) neighbours, and a
            server needs 2b + 1 vectors.

    Examples:
        >>> import numpy as np
        >>> CAF(b=1)(np.array([0.0]), np.array([[2.0], [1e30]])).round(6)
        array([1.])
    """

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        return vectors.mean(_filtered(vectors.squared_distances(), b))


def _filtered(squared_distances: Vector, b: int) -> Vector:
    """Return the weights of the least variance. Each pass sets one or more of them to 0."""
    count, least = len(squared_distances), math.inf
    best = weights = np.ones(count)
    while weights.sum() > count - 2 * b:
        left = np.flatnonzero(weights)
        squares = squared_distances[np.ix_(left, left)]
        if not (scale := squares.max()) > 0:  # all that are left are equal, or the run has diverged
            return weights
        variance, offsets = _widest_direction(squares / scale, weights[left] / weights.sum())
        if variance * scale < least:
            best, least = weights, variance * scale
        kept = 1 - (offsets / abs(offsets).max()) ** 2
        weights = weights.copy()
        weights[left] *= np.where(kept > _TIE, kept, 0)
    return best


def _widest_direction(squares: Vector, shares: Vector) -> tuple[float, Vector]:
    """Return the greatest variance along a direction, and a multiple of each offset along it.

    With Z for the offsets from the mean and P for the diagonal of the shares, the covariance is
    Zᵀ P Z. It has the eigenvalues of the small matrix √P Z Zᵀ √P, and the distances give Z Zᵀ.
    """
    means, roots = squares @ shares, np.sqrt(shares)
    gram = (means[:, None] + means - squares - shares @ means) / 2
    values, vectors = np.linalg.eigh(roots[:, None] * gram * roots)
    return float(values[-1]), gram @ (roots * vectors[:, -1])
