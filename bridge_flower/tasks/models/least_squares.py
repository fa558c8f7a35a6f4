"""The linear model of a regression."""

import math
from dataclasses import dataclass

import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.common.gpu import is_tensor
from bridge_flower.data.samples import Labels, Samples, row_weights
from bridge_flower.tasks.models.base import DenseModel, Draw, affine, squared_error


@dataclass(frozen=True)
class LeastSquares(DenseModel):
    """The vector is `torch.nn.Linear`'s weight, then its bias. It starts at zero."""

    features: int
    outputs: int
    row_limit: float = math.inf

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [(self.outputs, self.features), (self.outputs,)]

    def initial(self, rng: np.random.Generator) -> Vector:
        return np.zeros((self.features + 1) * self.outputs, np.float32)

    def add_gradient(
        self, w: Vector, samples: Samples, rows: Indices, total: Vector, draw: Draw
    ) -> None:
        if is_tensor(w):
            from bridge_flower.tasks.models import gpu_linear

            gpu_linear.add_gradient(
                gpu_linear.squared_error, self.outputs, self.row_limit, w, samples, rows, total
            )
            return
        for x, y in samples.batches(rows):
            slopes = 2 * (self.scores(w[None], x)[0] - y.T) / len(rows)
            slopes *= row_weights(x, self.row_limit)
            total[: -self.outputs] += (slopes @ x.reshape(len(x), -1)).ravel()
            total[-self.outputs :] += slopes.sum(axis=1)

    def layers(self, w: Vector, x: Vector, y: Labels) -> list[tuple[Vector, Vector]]:
        return [(x, 2 * (self.scores(w[None], x)[0] - y.T))]

    def scores(self, ws: Vector, x: Vector) -> Vector:
        return affine(ws, x, self.outputs)

    def losses(self, scores: Vector, y: Labels) -> Vector:
        return squared_error(scores, y)
