"""The one call by which an app lets a simulation poison its data."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge_flower.attacks.base import Poison
from bridge_flower.attacks.poison import Poisoner
from bridge_flower.attacks.triggers import like
from bridge_flower.common import ConfigError
from bridge_flower.common.gpu import download, is_tensor

HOW_TO_ADD = (
    "Add `x, y = bridge_flower.poisoned(x, y, classes=N)` where the app's train and evaluate take "
    "a batch or their data, and outside any cache. It changes nothing in an ordinary run."
)


@dataclass
class Poisoning:
    """What `poisoned` is to do during one call of the app, and how often it has done it."""

    attack: Poison
    measuring: bool
    """Whether the samples are test samples, on which the backdoor's success is measured."""
    calls: int = 0
    usable_calls: int = 0
    """When measuring, those with a sample that is not of the backdoor's target class."""


_current: ContextVar[Poisoning | None] = ContextVar("poisoning", default=None)


def poisoned(inputs: Any, labels: Any, classes: int) -> tuple[Any, Any]:
    """Let attacks such as `label-flip` and `backdoor` reach the data of your own Flower app.

    Call it on each batch, or on the whole data set, in both training and evaluation. It returns
    its arguments unchanged, except on a node that a simulation has made a data-poisoning attacker,
    and while a simulation measures a backdoor's success. Call it in the app's own process, and not
    in a `DataLoader`'s workers.

    Args:
        inputs: A NumPy array or a torch tensor, with a sample in each row. The backdoor's trigger
            sets a corner of the last two dimensions to the largest value in `inputs`.
        labels: An array or a tensor with each sample's class, from 0 to `classes` − 1.
        classes: The number of classes, or 0 for a regression, in which a label is any number.

    Returns:
        The inputs and the labels, with the same types, shapes and devices. The arguments are never
            written to.
    """
    if (use := _current.get()) is None:
        return inputs, labels
    x, y = (np.asarray(download(v.detach()) if is_tensor(v) else v) for v in (inputs, labels))
    if classes and (y.size != len(x) or not np.isin(y, np.arange(classes)).all()):
        raise ConfigError(f"poisoned needs one label from 0 to {classes - 1} for each sample.")
    if use.attack.aim and not classes:
        raise ConfigError("A backdoor needs classes. Choose another attack for a regression.")
    use.calls += 1
    if not len(x):
        return inputs, labels
    x = x if x.ndim > 2 else x.reshape(len(x), 1, -1)  # only a patch is the same in every batch
    poisoner = Poisoner.fitted(use.attack, (x, y), classes)
    if use.measuring and use.attack.aim:
        if not len(counted := np.flatnonzero(poisoner.counts(y))):
            return inputs, labels
        # Samples of the target class are left out, and others repeated to keep the shape.
        rows = np.resize(counted, len(x))
        x, y = poisoner.tested((x[rows], y[rows]))
    else:
        x, y = poisoner.poisoned((x, y))
    use.usable_calls += 1
    return like(inputs, x), like(labels, y)


@contextmanager
def poisoning(attack: Poison, measuring: bool = False) -> Iterator[Poisoning]:
    """Have `poisoned` apply an attack within the block, which must call it."""
    token = _current.set(use := Poisoning(attack, measuring))
    try:
        yield use
    finally:
        _current.reset(token)
    if not use.calls:
        where = "evaluation" if measuring else "training"
        raise MissingHookError(f"This attack needs the app's {where} data. {HOW_TO_ADD}")


class MissingHookError(ConfigError):
    pass
