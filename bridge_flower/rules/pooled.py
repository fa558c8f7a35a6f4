"""Rules to which a node's own vector is just one more."""

from bridge_flower.rules.base import Rule
from bridge_flower.rules.stacks.stack import Layers, Stack


class Pooled(Rule):
    """A node applies the server's formula to its neighbours and itself. Most must be honest."""

    def _least_neighbours(self, b: int) -> int:
        return max(1, 2 * b)

    def _least_vectors(self, b: int) -> int:
        return 2 * b + 1

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        return self._aggregate(neighbours + own, b)
