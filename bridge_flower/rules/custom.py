"""The base of a user's own rule."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from bridge_flower.common import ConfigError, Vector
from bridge_flower.rules.centred import Centred
from bridge_flower.rules.stack import Layers, Stack


@dataclass(frozen=True)
class CustomRule(Centred):
    """A rule written on NumPy arrays. It inherits validation, containers and a server's form."""

    _takes_tensors = False

    @abstractmethod
    def combine(self, own: Vector, neighbours: Vector, b: int) -> Vector:
        """Return a vector like `own`, of shape (d,), given finite `neighbours` of shape (n, d).

        Both are copies. `b` is the rule's own, or less if bad vectors have been dropped.
        """

    def least_neighbours(self, b: int) -> int:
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
