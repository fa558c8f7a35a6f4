"""What a model over a flat parameter vector is, and the scores and losses that models share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.common.gpu import download, is_tensor, upload
from bridge_flower.data.samples import Labels, Samples

Draw = tuple[int, int]
"""A node and the number of its batch, which seed whatever is random in a model."""
ImageShape = tuple[int, ...]


class Model(Protocol):
    @property
    def shapes(self) -> Sequence[tuple[int, ...]]:
        """The shapes of the arrays that lie end to end in the vector."""

    def initial(self, rng: np.random.Generator) -> Vector: ...

    def add_gradient(
        self, w: Vector, samples: Samples, rows: Indices, total: Vector, draw: Draw
    ) -> None:
        """Add the gradient of the mean loss over some rows to `total`."""

    def scores(self, ws: Vector, x: Vector) -> Vector:
        """Return the outputs of several models, of shape (models, outputs, samples)."""

    def losses(self, scores: Vector, y: Labels) -> Vector:
        """Return each sample's loss, of shape (models, samples)."""


class CompiledModel(ABC):
    """A model with compiled code for two jobs, which any other does by `add_gradient`."""

    @abstractmethod
    def gradient_call(
        self, w: Vector, samples: Samples, rows: Indices, total: Vector
    ) -> Callable[[], None]:
        """Return `add_gradient` as a compiled call, which any thread may make."""

    @abstractmethod
    def sweep(
        self, w: Vector, y: Vector, rate: float, decay: float, samples: Samples, rows: Indices
    ) -> Vector:
        """Do `Objective.sweep` without a whole gradient for each coordinate."""


class DenseModel(ABC):
    """A model of dense layers alone, whose samples' gradients can be clipped all at once."""

    @abstractmethod
    def layers(self, w: Vector, x: Vector, y: Labels) -> list[tuple[Vector, Vector]]:
        """Return each layer's inputs, and the derivatives of each sample's loss by its outputs.

        The first have a row for each sample, and the second a column.
        """


def affine(ws: Vector, x: Vector, outputs: int) -> Vector:
    if is_tensor(ws):
        x = upload(x, ws.device)
    weights, biases = ws[:, :-outputs], ws[:, -outputs:]
    products = weights.reshape(len(ws) * outputs, -1) @ x.reshape(len(x), -1).T
    return download(products.reshape(len(ws), outputs, -1) + biases[:, :, None])


def squared_error(scores: Vector, y: Labels) -> Vector:
    losses: Vector = np.square(scores - y.T).sum(axis=1)
    return losses


def cross_entropy(scores: Vector, y: Labels) -> Vector:
    shifted = scores - scores.max(axis=1, keepdims=True)
    losses: Vector = np.log(np.exp(shifted).sum(axis=1)) - shifted[:, y, np.arange(len(y))]
    return losses


def cross_entropy_slopes(scores: Vector, y: Labels) -> Vector:
    """Return the derivative of each sample's loss by each of one model's scores."""
    slopes: Vector = np.exp(scores - scores.max(axis=0))
    slopes /= slopes.sum(axis=0)
    slopes[y, np.arange(len(y))] -= 1
    return slopes


def squared_hinge(scores: Vector, y: Labels) -> Vector:
    """One class against all the others, summed over the classes."""
    signs = np.where(np.arange(scores.shape[1])[:, None] == y, np.float32(1), np.float32(-1))
    losses: Vector = np.square(np.maximum(1 - signs * scores, 0)).sum(axis=1)
    return losses
