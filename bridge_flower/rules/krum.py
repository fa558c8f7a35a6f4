from dataclasses import dataclass

from bridge_flower.rules.base import Rule
from bridge_flower.rules.stacks.stack import Layers, Stack


@dataclass(frozen=True)
class Krum(Rule):
    """The vector closest to its nearest others, the screening of BRIDGE-K.

    A node gives each of its n neighbours a score, and takes the vector of the one that scores
    least. A tie goes to the first.

        score(x) = Σ ‖x − v‖, over the n − b − 2 other vectors v that are nearest to x

    The node's own vector counts among those others, but is never chosen. This is from Fang, Yang
    and Bajwa (IEEE TSIPN 2022). A server sums squared distances (Blanchard et al. 2017).

    Args:
        b: The number of Byzantine neighbours to tolerate. A node needs b + 3 neighbours, and a
            server needs 2b + 3 vectors.

    Examples:
        >>> import numpy as np
        >>> Krum(b=1)(np.array([0.0]), np.array([[1e30], [1.0], [3.0], [6.0]]))
        array([1.])
    """

    _validates = True

    def _least_neighbours(self, b: int) -> int:
        return b + 3

    def _least_vectors(self, b: int) -> int:
        return 2 * b + 3

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        [best] = (neighbours + own).krum_order(b, 1, squared=False, exempt=1)
        return neighbours.copy_of(best)

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        [best] = vectors.krum_order(b, 1, squared=True)
        return vectors.copy_of(best)
