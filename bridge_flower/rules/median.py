from dataclasses import dataclass

from bridge_flower.rules.stacks.stack import Layers, Stack, Trim
from bridge_flower.rules.trimmed_mean import Trimming


@dataclass(frozen=True)
class Median(Trimming):
    """Coordinate-wise median, the screening of BRIDGE-M.

    In each coordinate, a node takes the median of its own value w and its n neighbours' values:

        y = median(w, x₁, …, xₙ)

    Of an even count, that is the mean of the middle two. This is from Fang, Yang and Bajwa (IEEE
    TSIPN 2022). A server has no value of its own (Yin et al. 2018).

    Args:
        b: The number of Byzantine neighbours to tolerate. The median resists any minority, so `b`
            does not change its result. One neighbour, or at a server one vector, is enough.

    Examples:
        >>> import numpy as np
        >>> Median()(np.array([0.0]), np.array([[1.0], [2.0], [1e30]]))
        array([1.5])
    """

    b: int = 0
    _validates = True

    def _least_neighbours(self, b: int) -> int:
        return 1

    def _least_vectors(self, b: int) -> int:
        return 1

    def _trim(self, own: Stack, neighbours: Stack, b: int) -> Trim:
        return Trim(neighbours + own, len(neighbours) // 2)

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        return vectors.median()
