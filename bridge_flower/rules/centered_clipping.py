from dataclasses import dataclass

from bridge_flower.common.options import option
from bridge_flower.rules.centred import Centred, clipping_factors, largest, moved
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.rules.stacks.stack import Layers, Stack


@dataclass(frozen=True)
class CenteredClipping(Centred):
    """Moves from the node's own vector by the mean of the clipped differences, several times.

    The centre v starts at the node's own vector w. In each iteration, with x running over the node
    and its neighbours:

        v ← v + the mean of (x − v) min(1, τ / ‖x − v‖)

    A server puts the coordinate-wise median in place of w.

    Args:
        b: The number of Byzantine neighbours to tolerate. A node needs b + 1 neighbours, and a
            server needs 2b + 1 vectors.
        radius: The clipping radius τ. With 0, each iteration sets it to the (b + 1)-th largest
            of the distances ‖x − v‖.
        iterations: How many times the centre moves, from 1 to 1,000.

    Examples:
        >>> import numpy as np
        >>> rule = CenteredClipping(b=1, radius=3, iterations=1)
        >>> rule(np.array([0.0]), np.array([[2.0], [4.0], [1e30]]))
        array([2.])
    """

    radius: float = option(0.0, "The clipping radius; 0 sets it from the inbox.")
    iterations: int = option(3, "How many times the centre moves.", 1, 1000)

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        centre, pool = own, neighbours + own
        for _ in range(self.iterations):
            distances = pool.distances_to(centre[0])
            factors = clipping_factors(distances, self.radius or largest(distances, b + 1))
            centre = stack_of([moved(centre, pool, factors / len(pool))])
        return centre[0]
