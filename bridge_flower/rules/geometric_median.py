from dataclasses import dataclass

import numpy as np

from bridge_flower.options import option
from bridge_flower.rules.base import Rule
from bridge_flower.rules.stack import Layers, Stack


@dataclass(frozen=True)
class GeometricMedian(Rule):
    """The point with the least sum of distances to the node and its neighbours.

    It is approached from the coordinate-wise median by smoothed Weiszfeld iterations, each a mean
    with the weights 1 / max(smoothing, distance).

    >>> import numpy as np
    >>> rule = GeometricMedian(b=1, iterations=100)
    >>> rule(np.array([-1.0, 0.0]), np.array([[1.0, 0.0], [0.0, 1e30]])).round(3).tolist()
    [0.0, 0.577]
    """

    iterations: int = option(6, "How many Weiszfeld iterations.", 1, 10_000)
    smoothing: float = option(1e-6, "The least distance that a weight divides by.", 1e-100)

    def _least_neighbours(self, b: int) -> int:
        return max(1, 2 * b)

    def _least_vectors(self, b: int) -> int:
        return 2 * b + 1

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        return self._aggregate(neighbours + own, b)

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        point = vectors.median()
        for _ in range(self.iterations):
            weights = 1 / np.maximum(vectors.distances_to(point), self.smoothing)
            if weights.any():  # or every distance has overflowed
                point = vectors.mean(weights)
        return point
