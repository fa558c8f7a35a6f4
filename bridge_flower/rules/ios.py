from dataclasses import dataclass

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.rules.base import Pooled
from bridge_flower.rules.stacks.stack import Layers, Stack


@dataclass(frozen=True)
class IOS(Pooled):
    """The mean, after removing b times the neighbour farthest from the mean of those left.

    This is the iterative outlier scissor of Wu, Chen and Ling. The set S starts as the node and its
    neighbours:

        b times: remove from S the neighbour x with the greatest ‖x − mean(S)‖
        y = mean(S)

    The node itself counts in every mean, and is never removed. A server may remove any vector.

    Args:
        b: The number of Byzantine neighbours to tolerate. A node needs max(1, 2b) neighbours, and a
            server needs 2b + 1 vectors.

    Examples:
        >>> import numpy as np
        >>> IOS(b=1)(np.array([0.0]), np.array([[4.0], [5.0], [-3.0]]))
        array([3.])
    """

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        pool = neighbours + own
        return pool.mean(survivors(pool.squared_distances(), b, exempt=1))

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        return vectors.mean(survivors(vectors.squared_distances(), b))


def survivors(
    squared_distances: Vector, b: int, exempt: int = 0, weights: Vector | None = None
) -> Vector:
    """Return the weight, by default 1, of each vector that is left, and 0 for the others.

    The last `exempt` stay. The vector farthest from a weighted mean has the greatest weighted sum
    of squared distances to its terms.
    """
    left = np.ones(len(squared_distances)) if weights is None else weights.copy()
    for _ in range(b):
        sums = np.where(left, squared_distances @ left, -1)
        left[sums[: len(left) - exempt].argmax()] = 0
    return left
