"""The gradients of the linear models, for vectors that are torch tensors."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bridge_flower.common import Indices
from bridge_flower.common.gpu import upload
from bridge_flower.data.samples import Samples, row_weights

Slopes = Callable[[Tensor, Tensor], Tensor]
"""From the scores and labels to the derivative of each sample's loss by each of its scores."""


def add_gradient(
    slopes_of: Slopes,
    outputs: int,
    row_limit: float,
    w: Any,
    samples: Samples,
    rows: Indices,
    total: Any,
) -> None:
    weights, biases = w[:-outputs].reshape(outputs, -1), w[-outputs:]
    for inputs, labels in samples.batches(rows):
        x = upload(inputs.reshape(len(inputs), -1), w.device).to(w.dtype)
        slopes = slopes_of(weights @ x.T + biases[:, None], upload(labels, w.device)) / len(rows)
        if row_limit < math.inf:
            slopes *= upload(row_weights(inputs, row_limit), w.device).to(w.dtype)
        total[:-outputs] += (slopes @ x).ravel()
        total[-outputs:] += slopes.sum(dim=1)


def squared_error(scores: Tensor, y: Tensor) -> Tensor:
    return 2 * (scores - y.T)


def cross_entropy(scores: Tensor, y: Tensor) -> Tensor:
    return scores.softmax(dim=0) - _one_hot(scores, y)


def squared_hinge(scores: Tensor, y: Tensor) -> Tensor:
    signs = 2 * _one_hot(scores, y) - 1
    return -2 * signs * (1 - signs * scores).clamp(min=0)


def _one_hot(scores: Tensor, y: Tensor) -> Tensor:
    return torch.zeros_like(scores).scatter(0, y[None], 1.0)
