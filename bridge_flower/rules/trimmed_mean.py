from dataclasses import dataclass

from bridge_flower.rules.stack import Layers, Stack, Trim
from bridge_flower.rules.trimming import Trimming


@dataclass(frozen=True)
class TrimmedMean(Trimming):
    """Coordinate-wise trimmed mean, the screening of BRIDGE-T.

    A node discards the `b` least and `b` greatest of its n neighbours' values in each coordinate,
    and averages the other n − 2b with its own, which is never discarded (Fang, Yang and Bajwa
    2022). A server has no value of its own (Yin et al. 2018).

    >>> import numpy as np
    >>> TrimmedMean(b=1)(np.array([0.0]), np.array([[1.0], [2.0], [1e30]]))
    array([1.])
    """

    _validates = True

    def _least_neighbours(self, b: int) -> int:
        return 2 * b + 1

    def _least_vectors(self, b: int) -> int:
        return 2 * b + 1

    def _trim(self, own: Stack, neighbours: Stack, b: int) -> Trim:
        return Trim(neighbours, b, exempt=own)

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        return vectors.trimmed_mean(b)
