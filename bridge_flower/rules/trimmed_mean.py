"""The trimmed mean, and the base of the other rules whose screening ends in one."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from bridge_flower.rules.base import Case, Rule
from bridge_flower.rules.stacks.stack import Layers, Stack, Trim


class Trimming(Rule):
    """A rule that ends in a trimmed mean, which a host takes for all its nodes in one call."""

    @abstractmethod
    def _trim(self, own: Stack, neighbours: Stack, b: int) -> Trim:
        """Say which trimmed mean a node takes."""

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        return own.trimmed_means([self._trim(own, neighbours, b)])[0]

    def _screen_all(self, cases: Sequence[Case]) -> list[Layers]:
        if type(self)._screen is not Trimming._screen:  # a subclass has a formula of its own
            return super()._screen_all(cases)
        trims = [self._trim(*case) for case in cases]
        # For NumPy arrays this is `ArrayStack.trimmed_means`, which calls the compiled kernel.
        return trims[0].ranked.trimmed_means(trims) if trims else []


@dataclass(frozen=True)
class TrimmedMean(Trimming):
    """Coordinate-wise trimmed mean, the screening of BRIDGE-T.

    In each coordinate, a node discards the b least and the b greatest of its n neighbours' values.
    It averages the rest with its own value w, which is never discarded:

        y = (w + the sum of the n − 2b values kept) / (n − 2b + 1)

    This is from Fang, Yang and Bajwa (IEEE TSIPN 2022). A server has no value of its own, and
    averages the values kept (Yin et al. 2018).

    Args:
        b: The number of Byzantine neighbours to tolerate. A node needs 2b + 1 neighbours, and a
            server needs 2b + 1 vectors.

    Examples:
        >>> import numpy as np
        >>> TrimmedMean(b=1)(np.array([0.0]), np.array([[1.0], [2.0], [1e30]]))
        array([1.])
    """

    _validates = True

    def _least_neighbours(self, b: int) -> int:
        return 2 * b + 1

    def _trim(self, own: Stack, neighbours: Stack, b: int) -> Trim:
        return Trim(neighbours, b, exempt=own)

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        return vectors.trimmed_mean(b)
