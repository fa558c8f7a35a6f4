"""What `learning-rate=auto` stands for."""

import math
from collections.abc import Sequence

from bridge_flower.common import Indices
from bridge_flower.data.curvature import Curvature, pooled_curvature, worst_curvature
from bridge_flower.data.samples import Dataset
from bridge_flower.privacy.accounting import Budget

LEARNING_RATES = {
    "digits": {"linear": 0.05, "softmax": 0.5, "mlp": 0.5, "cnn": 0.4},
    "mnist": {"linear": 0.02, "softmax": 0.25, "mlp": 0.1, "cnn": 0.1},
    "fashion-mnist": {"linear": 0.004, "softmax": 0.05, "mlp": 0.1, "cnn": 0.1},
    "cifar10": {"linear": 0.00025, "softmax": 0.005, "mlp": 0.05, "cnn": 0.05},
}
"""For each data set and model, tuned on 100 rounds of `bridge-t`; the MLP not on CIFAR-10."""
NETWORK_RATE = 0.05
"""For a network that nobody has tuned on its data."""

_TRAINING_SAMPLES = {"mnist": 60_000, "fashion-mnist": 60_000, "cifar10": 50_000}
_TUNED_BATCH = 32
_OVER_CURVATURE = {"linear": 0.4, "softmax": 3.0}
_STABLE = 0.5
"""A node that takes its neighbours' mean, and steps from there, diverges above it."""


def tuned_rate(dataset: str, model: str, nodes: int) -> float:
    """Among thousands of nodes, each has less than a batch, and the tuned rate would diverge."""
    share = _TRAINING_SAMPLES.get(dataset, math.inf) / nodes
    return LEARNING_RATES[dataset][model] * math.sqrt(min(1, share / _TUNED_BATCH))


def private_rate(budget: Budget, clip_norm: float) -> float:
    """Clipping bounds the gradient, so this needs no look at the samples."""
    return min(math.sqrt(budget.epsilon), 3) / clip_norm


def rate_for(model: str, data: Dataset, batch: int) -> float:
    """Return the rate that suits a typical batch of a linear model."""
    if model not in _OVER_CURVATURE:
        return NETWORK_RATE
    return _OVER_CURVATURE[model] / pooled_curvature(data.train, batch, data.row_limit)


def stable_rate(model: str, data: Dataset, shards: Sequence[Indices], batch: int) -> float:
    """Return the largest rate at which no node diverges.

    Only the squared losses can: the gradient of the softmax loss is bounded.
    """
    if model != "linear":
        return math.inf
    whole, single = worst_curvature(data.train, shards, data.row_limit)
    sampled = 0 < batch < max(map(len, shards))
    return _STABLE / max(whole, single / batch if sampled else 0)


def schema_rate(model: str, curvature: Curvature, batch: int) -> float:
    """Return a rate that every device can work out alone, and finds the same."""
    if model not in _OVER_CURVATURE:
        return NETWORK_RATE
    return _OVER_CURVATURE[model] / (curvature.whole + (curvature.single / batch if batch else 0))
