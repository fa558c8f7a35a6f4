from dataclasses import dataclass

import numpy as np

from bridge_flower.common.options import option
from bridge_flower.rules.base import Pooled
from bridge_flower.rules.stacks.stack import Layers, Stack


@dataclass(frozen=True)
class GeometricMedian(Pooled):
    """The point with the least sum of distances to the node and its neighbours.

    It is approximated by smoothed Weiszfeld iterations. The point v starts at the coordinate-wise
    median. In each iteration, with x running over the node and its neighbours:

        v ← Σ a x / Σ a, where a = 1 / max(smoothing, ‖x − v‖)

    Args:
        b: The number of Byzantine neighbours to tolerate. It is not part of the formula, but a node
            needs max(1, 2b) neighbours, and a server needs 2b + 1 vectors.
        iterations: How many Weiszfeld iterations to do, from 1 to 10,000.
        smoothing: The least distance that a weight divides by, so that no weight is infinite.

    Examples:
        >>> import numpy as np
        >>> rule = GeometricMedian(b=1, iterations=100)
        >>> rule(np.array([-1.0, 0.0]), np.array([[1.0, 0.0], [0.0, 1e30]])).round(3).tolist()
        [0.0, 0.577]
    """

    iterations: int = option(6, "How many Weiszfeld iterations.", 1, 10_000)
    smoothing: float = option(1e-6, "The least distance that a weight divides by.", 1e-100)

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        point = vectors.median()
        for _ in range(self.iterations):
            weights = 1 / np.maximum(vectors.distances_to(point), self.smoothing)
            if weights.any():  # or every distance has overflowed
                point = vectors.mean(weights)
        return point
