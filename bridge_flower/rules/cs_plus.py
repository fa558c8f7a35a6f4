from dataclasses import dataclass

from bridge_flower.rules.centred import Centred, clipping_factors, largest, moved
from bridge_flower.rules.stack import Layers, Stack


@dataclass(frozen=True)
class CSPlus(Centred):
    """The mean, after clipping each neighbour's difference to the 2b-th largest norm.

    From Gaucher et al. Every neighbour, and the node itself, has the weight 1 / (n + 1).

    >>> import numpy as np
    >>> CSPlus(b=1)(np.array([0.0]), np.array([[2.0], [3.0], [1e30]]))
    array([2.])
    """

    def _least_neighbours(self, b: int) -> int:
        return max(1, 2 * b)

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        distances = neighbours.distances_to(own[0])
        factors = clipping_factors(distances, largest(distances, max(1, 2 * b)))
        return moved(own, neighbours, factors / (len(neighbours) + 1))
