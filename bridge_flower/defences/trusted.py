"""What a defence may ask of trusted samples: how each sender's update changes the loss on them.

On samples that lack a class, the loss is least for a model that never predicts it, so the nodes
that teach it would seem harmful. Such a class is therefore left out of the loss, by lowering its
bias in the model's last array. Teaching it still takes something from the classes that it is like,
so the senders that raise its bias are never held to be worse than the median. An attacker can pass
for one of them, and then meets only the rest of the defence.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bridge_flower.common import Mask, Vector
from bridge_flower.common.gpu import beside, download, typed_as
from bridge_flower.rules.base import logger
from bridge_flower.rules.centred import clipping_factors, moved
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.rules.stacks.stack import Layers, Stack, flattened, split_like

PROBE = 0.1
"""The share of the way to each model at which the loss is taken, about that of one sender."""
MOST_MEDIANS = 4.0
"""An update counts as no longer than so many median ones. So no loss is taken at a vast model."""
LOWERING = 1e3
"""A class whose bias is so much lower has no probability left."""
MOST_PROBED = 1000
"""A loss is taken once for each class, to see whether it has samples, if there are no more."""

_WORST = 1e300
_NONE = np.zeros(0, bool)


class TrustedObjective(ABC):
    def rises(self, origin: Layers, vectors: Stack, lacking: Mask = _NONE) -> Vector:
        """Return how much the loss rises on a short way from the origin towards each vector."""
        distances = vectors.distances_to(origin)
        limit = MOST_MEDIANS * float(np.sort(distances)[len(distances) // 2])
        shares = PROBE * clipping_factors(distances, limit)
        with np.errstate(all="ignore"):
            rises = self._rises(origin, vectors, shares, lacking)
        rises = np.nan_to_num(rises, nan=_WORST, posinf=_WORST, neginf=_WORST)
        if lacking.any():
            teachers = _teachers(origin, vectors, lacking)
            rises[teachers] = np.minimum(rises[teachers], np.median(rises))
        return rises

    def lacking(self, model: Layers, outputs: int, after: int = 0) -> Mask:
        """Say which of the model's last values are the biases of classes that have no sample.

        `after` counts those that follow the biases, as their weight does in JAX.
        """
        with np.errstate(all="ignore"):
            unused = self._unused(model, outputs, after)
        return np.pad(unused & ~unused.all(), (0, after))  # or they are no classes' biases

    @abstractmethod
    def on_arrays(self, like: Vector) -> "TrustedObjective":
        """Return the same loss for arrays, which it moves to where a node's vectors are."""

    @abstractmethod
    def _rises(self, origin: Layers, vectors: Stack, shares: Vector, lacking: Mask) -> Vector: ...

    @abstractmethod
    def _unused(self, model: Layers, outputs: int, after: int) -> Mask:
        """Say which of them can be lowered without raising the loss."""


@dataclass(frozen=True)
class TrustedGradient(TrustedObjective):
    """It costs one gradient in a round, and `lacking` costs two."""

    gradient: Callable[[Vector], Vector]
    """Of the loss on the trusted samples, at a flat vector. It must change nothing."""

    def on_arrays(self, like: Vector) -> TrustedObjective:
        return TrustedGradient(lambda w: download(self.gradient(beside(w, like))))

    def _rises(self, origin: Layers, vectors: Stack, shares: Vector, lacking: Mask) -> Vector:
        slope = split_like(self.gradient(flattened(_lowered(origin, lacking))), origin)
        return shares * vectors.inner_products(origin, slope, slope)[:-1, 1]

    def _unused(self, model: Layers, outputs: int, after: int) -> Mask:
        unused = np.zeros(outputs, bool)
        for parity in range(2):  # to a softmax, lowering all is no change
            half = np.arange(outputs) % 2 == parity
            lowered = flattened(_lowered(model, np.pad(half, (0, after))))
            slopes = download(self.gradient(lowered)[-outputs - after :][:outputs])
            unused |= half & (slopes == 0)
        return unused


@dataclass(frozen=True)
class TrustedLoss(TrustedObjective):
    """It costs a call for each sender, and `lacking` one for each class. Both take one more."""

    loss: Callable[[Layers], float]
    """On the trusted samples, of a vector in the form of the senders'. It must change nothing."""

    def on_arrays(self, like: Vector) -> TrustedObjective:
        return TrustedLoss(lambda layers: self.loss([beside(each, like) for each in layers]))

    def _rises(self, origin: Layers, vectors: Stack, shares: Vector, lacking: Mask) -> Vector:
        if not np.isfinite(before := self.loss(_lowered(origin, lacking))):
            # Attackers have a part in that model, so this must not stop the run.
            logger.warning("The trusted loss of the last model is %s, and judges nobody.", before)
            return np.zeros(len(vectors))
        start, rows = stack_of([origin]), np.arange(len(vectors))[:, None]
        probes = (moved(start, vectors.take(row), shares[row]) for row in rows)
        return np.array([self.loss(_lowered(probe, lacking)) - before for probe in probes])

    def _unused(self, model: Layers, outputs: int, after: int) -> Mask:
        if outputs > MOST_PROBED:
            return np.zeros(outputs, bool)
        before = self.loss(model)
        each = (np.pad(one, (0, after)) for one in np.eye(outputs, dtype=bool))
        return np.array([self.loss(_lowered(model, one)) <= before for one in each])


def _teachers(origin: Layers, vectors: Stack, classes: Mask) -> Mask:
    """Say who raises one of their biases by over half as much as any sender does."""
    rows = [origin, *(vectors[row] for row in range(len(vectors)))]
    biases = [download(each[-1][-len(classes) :])[classes] for each in rows]
    raised = np.subtract(biases[1:], biases[0], dtype=float)
    teaches: Mask = (raised > np.maximum(raised.max(axis=0) / 2, 0)).any(axis=1)
    return teaches


def _lowered(model: Layers, classes: Mask) -> Layers:
    if not classes.any():
        return model
    last = model[-1] + 0  # a copy, of an array or of a tensor
    last[-len(classes) :] -= typed_as(beside(LOWERING * classes, last), last)
    return [*model[:-1], last]
