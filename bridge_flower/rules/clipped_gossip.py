import math
from dataclasses import dataclass

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.common.options import option
from bridge_flower.rules.centred import Centred, clipping_factors, moved
from bridge_flower.rules.stacks.stack import Layers, Stack


@dataclass(frozen=True)
class ClippedGossip(Centred):
    """Gossip in which each neighbour's difference z is clipped to a radius τ.

    With w the node's own vector, z = x − w for each neighbour x, and a that neighbour's weight:

        y = w + Σ a z min(1, τ / ‖z‖)

    This is from He, Karimireddy and Jaggi. A rule knows no graph, so each of the n neighbours has
    the weight 1 / (n + 1). A server puts the coordinate-wise median in place of w.

    Args:
        b: The number of Byzantine neighbours to tolerate. A node needs b + 1 neighbours, and a
            server needs 2b + 1 vectors.
        radius: The clipping radius τ. With 0, τ² = Σ a ‖z‖² / δ, where the sum leaves out the b
            farthest neighbours, and δ is their total weight.

    Examples:
        >>> import numpy as np
        >>> ClippedGossip(b=1)(np.array([0.0]), np.array([[3.0], [4.0], [1e30]]))
        array([3.])
    """

    radius: float = option(0.0, "The clipping radius; 0 sets it from the inbox.")

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        weights = np.full(len(neighbours), 1 / (len(neighbours) + 1))
        return clipped_gossip(own, neighbours, weights, b, self.radius)


def clipped_gossip(own: Stack, others: Stack, weights: Vector, b: int, radius: float) -> Layers:
    distances = others.distances_to(own[0])
    if not radius:
        near, far = np.split(distances.argsort(kind="stable"), [len(others) - b])
        spread = weights[near] @ distances[near] ** 2
        radius = math.sqrt(spread / weights[far].sum()) if b else math.inf
    return moved(own, others, weights * clipping_factors(distances, radius))
