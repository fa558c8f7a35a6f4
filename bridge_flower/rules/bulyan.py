from dataclasses import dataclass

from bridge_flower.rules.stacks.stack import Layers, Stack, Trim
from bridge_flower.rules.trimmed_mean import Trimming


@dataclass(frozen=True)
class Bulyan(Trimming):
    """Krum repeated, then a coordinate-wise mean, the screening of BRIDGE-B.

    A node with its own vector w selects some of its n neighbours by `Krum`, one at a time, and
    applies `TrimmedMean` to them:

        y = TrimmedMean(b)(w, the n − (2b + 1) neighbours selected)

    This is from Fang, Yang and Bajwa (IEEE TSIPN 2022). With exactly 4b + 1 neighbours a node trims
    all that it selected, and so keeps its own vector. A server selects n − 2b vectors, and averages
    the n − 4b values closest to each coordinate's median (El Mhamdi et al. 2018).

    Args:
        b: The number of Byzantine neighbours to tolerate. A node needs max(4b, 3b + 2) + 1
            neighbours, and a server needs 4b + 3 vectors.

    Examples:
        >>> import numpy as np
        >>> Bulyan(b=1)(np.array([0.0]), np.array([[1e30], [1.0], [2.0], [4.0], [8.0], [16.0]]))
        array([1.])
    """

    _validates = True

    def _least_neighbours(self, b: int) -> int:
        return max(4 * b, 3 * b + 2) + 1

    def _least_vectors(self, b: int) -> int:
        return 4 * b + 3

    def _trim(self, own: Stack, neighbours: Stack, b: int) -> Trim:
        count = len(neighbours) - (2 * b + 1)
        selected = (neighbours + own).krum_order(b, count, squared=False, exempt=1)
        return Trim(neighbours.take(selected), b, exempt=own)

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        selected = vectors.krum_order(b, len(vectors) - 2 * b, squared=True)
        return vectors.take(selected).mean_near_median(len(vectors) - 4 * b)
