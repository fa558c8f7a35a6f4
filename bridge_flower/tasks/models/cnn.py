"""A small convolutional network in torch, over a flat parameter vector."""

import math

import numpy as np
import torch
from torch.nn import functional

from bridge_flower.common import ConfigError, Indices, Vector
from bridge_flower.common.gpu import as_tensor, held_as
from bridge_flower.data.samples import Labels, Samples
from bridge_flower.tasks.models.as_torch import logits
from bridge_flower.tasks.models.base import Draw, ImageShape, cross_entropy
from bridge_flower.tasks.torch_state import exact_cudnn, one_thread

CHANNELS = (8, 16)
HIDDEN = 32


class Cnn:
    """Two 3×3 convolutions, each with ReLU and 2×2 max pooling, then two dense layers.

    The vector is each layer's weight, then its bias, in torch's own layout.
    """

    def __init__(self, shape: ImageShape, classes: int) -> None:
        if len(shape) not in (2, 3) or min(shape[-2:]) < 4:
            raise ConfigError(
                f"The cnn needs images, as ([channels,] height, width); a sample here is {shape}."
            )
        channels, height, width = (1, *shape)[-3:]
        weights = [
            (CHANNELS[0], channels, 3, 3),
            (CHANNELS[1], CHANNELS[0], 3, 3),
            (HIDDEN, CHANNELS[1] * (height // 4) * (width // 4)),
            (classes, HIDDEN),
        ]
        self.shapes = [shape for weight in weights for shape in (weight, weight[:1])]

    def initial(self, rng: np.random.Generator) -> Vector:
        """He initialisation, with zero biases."""
        layers = [
            rng.normal(0, math.sqrt(2 / math.prod(shape[1:])) if shape[1:] else 0, shape).ravel()
            for shape in self.shapes
        ]
        return np.concatenate(layers).astype(np.float32)

    @one_thread()
    def add_gradient(
        self, w: Vector, samples: Samples, rows: Indices, total: Vector, draw: Draw
    ) -> None:
        flat = as_tensor(w).requires_grad_()
        for x, y in samples.batches(rows):
            labels = torch.from_numpy(y).to(flat.device, non_blocking=True)
            with exact_cudnn(flat.device), torch.enable_grad():
                scores = self._forward(flat, x)
                loss = functional.cross_entropy(scores, labels, reduction="sum")
                total += held_as(torch.autograd.grad(loss, flat)[0], total) / len(rows)

    @one_thread()
    def scores(self, ws: Vector, x: Vector) -> Vector:
        flats = [as_tensor(w) for w in ws]
        with exact_cudnn(flats[0].device):
            return np.stack([self._forward(flat, x).cpu().numpy().T for flat in flats])

    def losses(self, scores: Vector, y: Labels) -> Vector:
        return cross_entropy(scores, y)

    def _forward(self, flat: torch.Tensor, x: Vector) -> torch.Tensor:
        pieces = torch.split(flat, [math.prod(shape) for shape in self.shapes])
        p = [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]
        return logits(p, torch.from_numpy(x).to(flat.device, non_blocking=True))
