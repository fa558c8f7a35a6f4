"""Classifiers over a flat parameter vector."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import Vector

Labels = NDArray[np.int64]
ImageShape = tuple[int, ...]


class Model(Protocol):
    def initial(self, rng: np.random.Generator) -> Vector: ...

    def gradient(self, w: Vector, x: Vector, y: Labels) -> Vector:
        """Return the gradient of the mean loss over a batch, as a new array."""

    def scores(self, ws: Vector, x: Vector) -> Vector:
        """Return the class scores of several models, of shape (models, classes, samples)."""

    def losses(self, scores: Vector, y: Labels) -> Vector:
        """Return each sample's loss, of shape (models, samples)."""


def _is_label(scores: Vector, y: Labels) -> NDArray[np.bool_]:
    matches: NDArray[np.bool_] = np.arange(scores.shape[-2])[:, None] == y
    return matches


def _log_softmax(scores: Vector) -> Vector:
    shifted: Vector = scores - scores.max(axis=-2, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-2, keepdims=True))
    return shifted


def cross_entropy(scores: Vector, y: Labels) -> Vector:
    return -_log_softmax(scores)[..., y, np.arange(len(y))]


def _cross_entropy_slope(scores: Vector, y: Labels) -> Vector:
    return np.exp(_log_softmax(scores)) - _is_label(scores, y)


def _hinge_excess(scores: Vector, y: Labels) -> Vector:
    """How far each score is on the wrong side of +1 for the label, or of −1 for the others."""
    return np.where(_is_label(scores, y), np.minimum(scores - 1, 0), np.maximum(scores + 1, 0))


def _squared_hinge(scores: Vector, y: Labels) -> Vector:
    losses: Vector = np.square(_hinge_excess(scores, y)).sum(axis=-2)
    return losses


def _squared_hinge_slope(scores: Vector, y: Labels) -> Vector:
    return 2 * _hinge_excess(scores, y)


@dataclass(frozen=True)
class Linear:
    """One linear score a class, from zero. The vector is `torch.nn.Linear`'s weight, then bias."""

    features: int
    classes: int
    losses: Callable[[Vector, Labels], Vector]
    slope: Callable[[Vector, Labels], Vector]

    def initial(self, rng: np.random.Generator) -> Vector:
        return np.zeros((self.features + 1) * self.classes, np.float32)

    def gradient(self, w: Vector, x: Vector, y: Labels) -> Vector:
        slope = self.slope(self.scores(w[None], x)[0], y) / len(y)
        return np.concatenate([(slope @ x.reshape(len(y), -1)).ravel(), slope.sum(axis=1)])

    def scores(self, ws: Vector, x: Vector) -> Vector:
        weights, biases = ws[:, : -self.classes], ws[:, -self.classes :]
        products = weights.reshape(-1, self.features) @ x.reshape(len(x), -1).T
        return products.reshape(len(ws), self.classes, -1) + biases[:, :, None]


def _cnn(shape: ImageShape, classes: int) -> Model:
    from bridge_flower.tasks.cnn import Cnn  # the only model that needs torch

    return Cnn(shape, classes)


MODELS: dict[str, Callable[[ImageShape, int], Model]] = {
    "linear": lambda shape, classes: Linear(
        math.prod(shape), classes, _squared_hinge, _squared_hinge_slope
    ),
    "softmax": lambda shape, classes: Linear(
        math.prod(shape), classes, cross_entropy, _cross_entropy_slope
    ),
    "cnn": _cnn,
}
