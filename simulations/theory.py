"""A strongly convex problem whose test loss is the squared distance to the known optimum."""

import math

import numpy as np
from torch import nn

from bridge_flower import TorchTask

FEATURES, SAMPLES = 10, 100_000
OPTIMUM = np.linspace(-1, 1, FEATURES)


def data():
    """Train on y = OPTIMUM · x + noise. Test on the scaled axes, without noise."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((SAMPLES, FEATURES))
    axes = math.sqrt(FEATURES) * np.eye(FEATURES)
    return (x, x @ OPTIMUM + rng.standard_normal(SAMPLES)), (axes, axes @ OPTIMUM)


task = TorchTask(lambda: nn.Linear(FEATURES, 1, bias=False), data=data)
