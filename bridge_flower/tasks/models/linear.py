"""One linear score for each class, under the squared hinge or the softmax loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import Indices, Vector
from bridge_flower.common.compiling import compiled_sum
from bridge_flower.common.gpu import is_tensor
from bridge_flower.data.samples import Labels, Samples, row_weights
from bridge_flower.tasks.models.base import (
    CompiledModel,
    DenseModel,
    Draw,
    affine,
    cross_entropy,
    cross_entropy_slopes,
    squared_hinge,
)


@dataclass(frozen=True)
class Linear(CompiledModel, DenseModel):
    """The vector is `torch.nn.Linear`'s weight, then its bias. It starts at zero."""

    features: int
    classes: int
    hinge: bool
    row_limit: float = math.inf

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [(self.classes, self.features), (self.classes,)]

    def initial(self, rng: np.random.Generator) -> Vector:
        return np.zeros((self.features + 1) * self.classes, np.float32)

    def add_gradient(
        self, w: Vector, samples: Samples, rows: Indices, total: Vector, draw: Draw
    ) -> None:
        if is_tensor(w):
            from bridge_flower.tasks.models import gpu_linear

            slopes = gpu_linear.squared_hinge if self.hinge else gpu_linear.cross_entropy
            gpu_linear.add_gradient(slopes, self.classes, self.row_limit, w, samples, rows, total)
        else:
            self.gradient_call(w, samples, rows, total)()

    def gradient_call(
        self, w: Vector, samples: Samples, rows: Indices, total: Vector
    ) -> Callable[[], None]:
        if not w.size == total.size == (self.features + 1) * self.classes:
            raise ValueError(f"a vector of {w.size} parameters does not fit {self}")
        images = samples.inputs.reshape(len(samples), self.features)
        batch = images, samples.white, samples.labels, rows
        return partial(_add_gradient, w, *batch, self.hinge, self.row_limit, total)

    def sweep(
        self, w: Vector, y: Vector, rate: float, decay: float, samples: Samples, rows: Indices
    ) -> Vector:
        x = samples.inputs[rows].reshape(len(rows), -1) * np.float32(1 / samples.white)
        columns = np.vstack([x.T, np.ones((1, len(rows)), x.dtype)]).copy()
        [scores], swept = self.scores(w[None], x), y - rate * decay * w
        weights = row_weights(x, self.row_limit)
        _sweep(w, columns, scores.copy(), samples.labels[rows], weights, self.hinge, rate, swept)
        return swept

    def layers(self, w: Vector, x: Vector, y: Labels) -> list[tuple[Vector, Vector]]:
        [scores] = self.scores(w[None], x)
        if not self.hinge:
            return [(x, cross_entropy_slopes(scores, y))]
        signs = np.where(np.arange(self.classes)[:, None] == y, 1, -1)
        return [(x, -2 * signs * np.maximum(1 - signs * scores, 0))]

    def scores(self, ws: Vector, x: Vector) -> Vector:
        return affine(ws, x, self.classes)

    def losses(self, scores: Vector, y: Labels) -> Vector:
        return (squared_hinge if self.hinge else cross_entropy)(scores, y)


# Compiled, because on a batch of 32 NumPy spends longer on its calls than on the arithmetic.
@compiled_sum
def _add_gradient(
    w: Vector,
    images: NDArray[Any],
    white: int,
    labels: Labels,
    rows: Indices,
    hinge: bool,
    row_limit: float,
    total: Vector,
) -> None:
    features = images.shape[1]
    classes = len(w) // (features + 1)
    weights, biases = w[:-classes].reshape(classes, features), w[-classes:]
    weight_total, bias_total = total[:-classes].reshape(classes, features), total[-classes:]
    x, scores = np.empty(features, np.float32), np.empty(classes, np.float32)
    for row in rows:
        for k in range(features):
            x[k] = np.float32(images[row, k]) * np.float32(1 / white)
        weight = 1.0
        if row_limit < np.inf:
            length = 1.0
            for k in range(features):
                length += np.float64(x[k]) ** 2
            weight = min(1.0, row_limit / length)
        for c in range(classes):
            score = biases[c]
            for k in range(features):
                score += weights[c, k] * x[k]
            scores[c] = score
        if not hinge:
            scores[:] = np.exp(scores - scores.max())
            scores /= scores.sum()
        for c in range(classes):
            if hinge:
                sign = 1 if c == labels[row] else -1
                slope = 0 if sign * scores[c] >= 1 else 2 * (scores[c] - sign)
            else:
                slope = scores[c] - (c == labels[row])
            if slope != 0:
                share = np.float32(weight * slope / len(rows))
                bias_total[c] += share
                for k in range(features):
                    weight_total[c, k] += share * x[k]


@compiled_sum
def _sweep(
    w: Vector,
    columns: Vector,
    scores: Vector,
    labels: Labels,
    weights: Vector,
    hinge: bool,
    rate: float,
    out: Vector,
) -> None:
    """Subtract each partial derivative from `out` in turn, keeping the scores up to date.

    `columns` has a row for each feature, and a last one of ones for the biases.
    """
    features, (classes, samples) = len(columns) - 1, scores.shape
    for at in range(len(w)):
        c, k = (
            divmod(at, features) if at < features * classes else (at - len(w) + classes, features)
        )
        total = 0.0
        for row in range(samples):
            if columns[k, row] == 0:
                continue
            if hinge:
                sign = 1 if c == labels[row] else -1
                slope = 0.0 if sign * scores[c, row] >= 1 else 2.0 * (scores[c, row] - sign)
            else:
                odds = 0.0
                for other in range(classes):
                    odds += np.exp(scores[other, row] - scores[c, row])
                slope = 1 / odds - (c == labels[row])
            total += weights[row] * slope * columns[k, row]
        out[at] -= rate * total / samples
        for row in range(samples):
            scores[c, row] += (out[at] - w[at]) * columns[k, row]
