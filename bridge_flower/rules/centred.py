"""Rules that judge each neighbour from a vector that they trust."""

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.rules.base import Rule
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.rules.stacks.stack import Layers, Stack


class Centred(Rule):
    """A node trusts its own vector. A server puts the coordinate-wise median in its place."""

    def _least_neighbours(self, b: int) -> int:
        return b + 1

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        return self._screen(stack_of([vectors.median()]), vectors, b)


def clipping_factors(distances: Vector, radius: float) -> Vector:
    """Return min(1, radius / distance), which is 1 at a distance of 0."""
    return np.divide(radius, distances, out=np.ones(len(distances)), where=distances > radius)


def largest(values: Vector, rank: int) -> float:
    """Return the `rank`-th largest value, counted from 1."""
    return float(np.sort(values)[-rank])


def moved(centre: Stack, others: Stack, shares: Vector) -> Layers:
    """Return centre + Σ share (other − centre), with no difference that could overflow."""
    return (others + centre).weighted_sum(np.append(shares, 1 - shares.sum()))
