"""The first form of our own rule. Stored runs repeat by it, so its numbers must never change."""

from dataclasses import dataclass

from bridge_flower.rules.centred import Centred
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.rules.stacks.stack import Layers, Stack


@dataclass(frozen=True)
class RobustV1(Centred):
    """The first form of `Robust`, kept so that stored runs repeat. For new work, use `Robust`.

    It is centred soft clipping, with a tighter limit along the model itself.

    Nodes with non-IID data are far apart, which gives a malicious update room to hide. But they
    agree closely on how far the model reaches in its own direction, and that is where an attack
    does most harm. So a node with its own vector w does this:

    1. The centre is the trimmed mean. The radius r is the (b + 1)-th largest distance d of a
       neighbour from the centre.
    2. A neighbour's offset is its component along w, less the median of those components and the
       node's own. Its scaled offset is s = |offset| min(1, r / d).
    3. The limit l is twice the (b + 1)-th largest s, or 0.15 r if that is more.
    4. Each neighbour x is moved along w, so that no offset exceeds the (b + 1)-th largest in size.

    The result is a weighted mean of w and the moved neighbours:

        a = min(1, r / d) min(1, 4r / d)³ min(1, l / s)³
        y = (w + Σ a x) / (1 + Σ a)

    A server puts the coordinate-wise median in place of w. The rule is this project's own, and has
    no paper or theorem. The algorithm `robust-v1` adds two running means to it.

    Args:
        b: The number of Byzantine neighbours to tolerate. A node needs 2b + 1 neighbours, and a
            server needs 2b + 1 vectors.

    Examples:
        >>> import numpy as np
        >>> honest = [[10.0, 3.0], [10.0, -3.0], [10.0, 3.0], [10.0, -3.0]]
        >>> RobustV1(b=1)(np.array([10.0, 0.0]), np.array([*honest, [8.0, 0.0]])).round(2).tolist()
        [10.0, 0.0]
    """

    def _least_neighbours(self, b: int) -> int:
        return 2 * b + 1

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        return gated_mean(own, neighbours, b, drift=own[0])


def gated_mean(own: Stack, neighbours: Stack, b: int, drift: Layers) -> Layers:
    """Apply `RobustV1`, with step 4 also along the part of `drift` that is across `own`."""
    from bridge_flower.rules.gate import gate  # numba loads at first use

    pool = neighbours + own
    products = pool.inner_products(neighbours.trimmed_mean(b, exempt=own), own[0], drift)
    return (pool + stack_of([drift])).weighted_sum(gate(products, b))
