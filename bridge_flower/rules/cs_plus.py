from dataclasses import dataclass

from bridge_flower.rules.centred import Centred, clipping_factors, largest, moved
from bridge_flower.rules.stacks.stack import Layers, Stack


@dataclass(frozen=True)
class CSPlus(Centred):
    """The mean, after clipping each neighbour's difference to the 2b-th largest norm.

    With w the node's own vector, z = x − w for each of its n neighbours x, and τ the 2b-th largest
    of the norms ‖z‖:

        y = w + Σ z min(1, τ / ‖z‖) / (n + 1)

    This is from Gaucher et al. A server puts the coordinate-wise median in place of w.

    Args:
        b: The number of Byzantine neighbours to tolerate. A node needs max(1, 2b) neighbours, and a
            server needs 2b + 1 vectors.

    Examples:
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
