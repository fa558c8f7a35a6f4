"""Your model, and if you wish your loss and your data. The keys are in pyproject.toml."""

import math

from torch import nn

from bridge_flower import TorchTask


def make_model(shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Return any torch module, for samples of this shape and so many classes or numbers."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), 32),
        nn.ReLU(),
        nn.Linear(32, outputs),
    )


task = TorchTask(
    make_model,
    # Such as nn.L1Loss(). None is the cross-entropy, or for a regression the mean squared error.
    loss=None,
    # A function that returns a torch Dataset or (x, y), or two of them to train and to test on.
    # None is the `dataset` of pyproject.toml: with data here, remove that key.
    data=None,
    # There are also collate_fn, optimizer and metrics: see help(TorchTask).
)
