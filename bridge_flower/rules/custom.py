"""The base of a user's own rule."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from bridge_flower.common import ConfigError, Vector
from bridge_flower.rules.centred import Centred
from bridge_flower.rules.stacks.stack import Layers, Stack


@dataclass(frozen=True)
class CustomRule(Centred):
    """The base class of an aggregation rule of your own, written on NumPy arrays.

    Override `combine`, and `least_neighbours` if 2b + 1 is not right. The rule inherits the
    dropping of bad vectors, the support for every kind of model, and `aggregate`, in which the
    coordinate-wise median stands in for the node's own vector. If the subclass is a frozen
    dataclass, its fields with plain defaults become its `options` in a run.

    Args:
        b: The number of Byzantine neighbours to tolerate, 0 or more.
    """

    _takes_tensors = False

    @abstractmethod
    def combine(self, own: Vector, neighbours: Vector, b: int) -> Vector:
        """Combine a node's vector with its neighbours'. Both arrays are copies.

        Args:
            own: The node's own vector, of shape (d,).
            neighbours: The n neighbours' vectors, of shape (n, d). They are all finite.
            b: The rule's `b`, or less if too few vectors are left for it once bad ones are dropped.

        Returns:
            The screened vector, of shape (d,).
        """

    def least_neighbours(self, b: int) -> int:
        """Say how many neighbours `combine` needs.

        Args:
            b: The number of Byzantine neighbours to tolerate.

        Returns:
            The fewest neighbours. By default that is 2b + 1.
        """
        return 2 * b + 1

    def _least_neighbours(self, b: int) -> int:
        return max(1, self.least_neighbours(b))

    def _least_vectors(self, b: int) -> int:
        return max(2 * b + 1, self.least_neighbours(b))

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        [mine] = own.matrix()
        result = np.asarray(self.combine(mine, neighbours.matrix(), b))
        if result.shape != mine.shape or result.dtype.kind not in "iuf":
            raise ConfigError(
                f"{self!r} returned {result.dtype} of shape {result.shape}. "
                f"Return real numbers of the shape of own, here {mine.shape}."
            )
        pieces = np.split(result, np.cumsum([layer.size for layer in own[0]], dtype=int))[:-1]
        return [piece.astype(like.dtype) for piece, like in zip(pieces, own[0], strict=True)]
