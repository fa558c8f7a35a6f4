from dataclasses import dataclass

from bridge_flower.rules.base import Rule
from bridge_flower.rules.stack import Layers, Stack


@dataclass(frozen=True)
class Median(Rule):
    """Coordinate-wise median, the screening of BRIDGE-M.

    A node takes the median of its neighbours' values and its own; of an even count, the mean of
    the middle two. It resists any minority, so `b` is accepted but changes nothing.

    >>> import numpy as np
    >>> Median()(np.array([0.0]), np.array([[1.0], [2.0], [1e30]]))
    array([1.5])
    """

    b: int = 0

    def _least_neighbours(self, b: int) -> int:
        return 1

    def _least_vectors(self, b: int) -> int:
        return 1

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        return (neighbours + own).median()

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        return vectors.median()
