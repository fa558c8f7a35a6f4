"""What a defence may ask of trusted samples: how each sender's update changes the loss on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bridge_flower.common import ConfigError, Vector
from bridge_flower.rules.centred import clipping_factors, moved
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.rules.stacks.stack import Layers, Stack, flattened, split_like

PROBE = 0.1
"""The share of the way to each model at which the loss is taken, about that of one sender."""
MOST_MEDIANS = 4.0
"""An update counts as no longer than so many median ones. So no loss is taken at a vast model."""

_WORST = 1e300


class Trusted(ABC):
    def rises(self, origin: Layers, vectors: Stack) -> Vector:
        """Return how much the loss rises on a short way from the origin towards each vector."""
        distances = vectors.distances_to(origin)
        limit = MOST_MEDIANS * float(np.sort(distances)[len(distances) // 2])
        shares = PROBE * clipping_factors(distances, limit)
        with np.errstate(all="ignore"):
            rises = self._rises(origin, vectors, shares)
        return np.nan_to_num(rises, nan=_WORST, posinf=_WORST, neginf=_WORST)

    @abstractmethod
    def _rises(self, origin: Layers, vectors: Stack, shares: Vector) -> Vector: ...


@dataclass(frozen=True)
class TrustedGradient(Trusted):
    """It costs one gradient in a round."""

    gradient: Callable[[Vector], Vector]
    """Of the loss on the trusted samples, at a flat vector. It must change nothing."""

    def _rises(self, origin: Layers, vectors: Stack, shares: Vector) -> Vector:
        slope = split_like(self.gradient(flattened(origin)), origin)
        return shares * vectors.inner_products(origin, slope, slope)[:-1, 1]


@dataclass(frozen=True)
class TrustedLoss(Trusted):
    """It costs a call for each sender, and one more."""

    loss: Callable[[Layers], float]
    """On the trusted samples, of a vector in the form of the senders'. It must change nothing."""

    def _rises(self, origin: Layers, vectors: Stack, shares: Vector) -> Vector:
        if not np.isfinite(before := self.loss(origin)):
            raise ConfigError(f"The trusted loss is {before}. It must be a finite number.")
        start, rows = stack_of([origin]), np.arange(len(vectors))[:, None]
        losses = [self.loss(moved(start, vectors.take(row), shares[row])) for row in rows]
        return np.array([loss - before for loss in losses])
