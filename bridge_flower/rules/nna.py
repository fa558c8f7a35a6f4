from dataclasses import dataclass

from bridge_flower.rules.centred import Centred
from bridge_flower.rules.stacks.stack import Layers, Stack


@dataclass(frozen=True)
class NNA(Centred):
    """The mean of a node and its n − b nearest neighbours.

    This is nearest-neighbour averaging. With w the node's own vector, and n neighbours:

        y = (w + the sum of the n − b vectors nearest to w) / (n − b + 1)

    With local momentum it is MoNNA (Farhadkhani et al.). A server puts the coordinate-wise median
    in place of w.

    Args:
        b: The number of Byzantine neighbours to tolerate. A node needs b + 1 neighbours, and a
            server needs 2b + 1 vectors.

    Examples:
        >>> import numpy as np
        >>> NNA(b=1)(np.array([0.0]), np.array([[1.0], [5.0], [-6.0]]))
        array([2.])
    """

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        nearest = neighbours.distances_to(own[0]).argsort(kind="stable")[: len(neighbours) - b]
        return (neighbours.take(nearest) + own).mean()
