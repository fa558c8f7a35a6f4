"""A network with one hidden layer, over a flat parameter vector."""

import math
from typing import Any

import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.common.gpu import download, is_tensor, upload
from bridge_flower.common.layout import Layout
from bridge_flower.common.threads import one_thread
from bridge_flower.data.samples import Labels, Samples
from bridge_flower.tasks.models.base import DenseModel, Draw, cross_entropy, cross_entropy_slopes

HIDDEN = 32


class Mlp(DenseModel):
    """`Flatten`, `Linear`, `ReLU` and `Linear`, under the softmax loss.

    The vector is each layer's weight, then its bias, in torch's own layout. The gradient is written
    out, because on a batch of 32 autograd spends longer on its calls than on the arithmetic.
    """

    def __init__(self, features: int, classes: int) -> None:
        self.shapes = [(HIDDEN, features), (HIDDEN,), (classes, HIDDEN), (classes,)]
        self._layout = Layout.of(self.shapes)

    def initial(self, rng: np.random.Generator) -> Vector:
        """Uniform within 1 / √inputs, as `torch.nn.Linear` starts."""
        layers = [
            rng.uniform(-1, 1, outputs * (inputs + 1)) / math.sqrt(inputs)
            for outputs, inputs in self.shapes[::2]
        ]
        return np.concatenate(layers).astype(np.float32)

    @one_thread()
    def add_gradient(
        self, w: Vector, samples: Samples, rows: Indices, total: Vector, draw: Draw
    ) -> None:
        arrays, totals = self._layout.split(w), self._layout.split(total)
        for inputs, y in samples.batches(rows):
            x = _beside(w, inputs.reshape(len(y), -1))
            hidden, scores = _forward(arrays, x)
            slopes = _slopes(scores, y) / len(rows)
            inner = (arrays[2].T @ slopes) * (hidden > 0)
            parts = inner @ x, inner.sum(1), slopes @ hidden.T, slopes.sum(1)
            for summed, part in zip(totals, parts, strict=True):
                summed += part

    def layers(self, w: Vector, x: Vector, y: Labels) -> list[tuple[Vector, Vector]]:
        hidden, scores = _forward(arrays := self._layout.split(w), x)
        slopes = _slopes(scores, y)
        return [(x, (arrays[2].T @ slopes) * (hidden > 0)), (hidden.T, slopes)]

    @one_thread()
    def scores(self, ws: Vector, x: Vector) -> Vector:
        x = _beside(ws, x.reshape(len(x), -1))
        return np.stack([download(_forward(self._layout.split(w), x)[1]) for w in ws])

    def losses(self, scores: Vector, y: Labels) -> Vector:
        return cross_entropy(scores, y)


def _beside(w: Any, x: Vector) -> Vector:
    """Return the inputs on the parameters' device."""
    moved: Vector = upload(x, w.device).to(w.dtype) if is_tensor(w) else x
    return moved


def _forward(arrays: list[Vector], x: Vector) -> tuple[Vector, Vector]:
    """Return the hidden units' outputs and the scores, with a column for each sample."""
    first, first_bias, second, second_bias = arrays
    hidden = (first @ x.T + first_bias[:, None]).clip(min=0)
    return hidden, second @ hidden + second_bias[:, None]


def _slopes(scores: Any, y: Labels) -> Any:
    """Return the derivative of each sample's loss by each of its scores."""
    if is_tensor(scores):
        from bridge_flower.tasks.models import gpu_linear

        return gpu_linear.cross_entropy(scores, upload(y, scores.device))
    return cross_entropy_slopes(scores, y)
