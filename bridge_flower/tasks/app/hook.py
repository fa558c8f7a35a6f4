"""What is done to an app's batches in one call of it, and the call by which it hands them over."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bridge_flower.attacks.base import Labelled
from bridge_flower.attacks.poison import Poisoner
from bridge_flower.attacks.triggers import Array, like, main_array
from bridge_flower.common import ConfigError
from bridge_flower.common.gpu import as_numpy


@dataclass
class Use(ABC):
    """The batches come either through `poisoned` or by interception, so none comes twice."""

    by_call: bool | None
    """Whether they come through `poisoned`. If that is not known, the first batch decides."""
    needs_mark: bool
    """Whether the attack has a trigger."""
    fitted_to: Any
    """Inputs of the kind that the trigger suits, if it has been fitted."""
    process: int = field(default_factory=os.getpid, init=False)
    calls: int = field(default=0, init=False)

    def marked(self, inputs: Any) -> Any:
        """Return what a module gets in place of its inputs, or None if they get no trigger."""
        if not self.needs_mark:
            return None
        x = as_numpy(main_array(inputs)[1])
        usual = x if self.fitted_to is None else main_array(self.fitted_to)[1]
        if (x.ndim, x.dtype.kind) != (usual.ndim, usual.dtype.kind):
            return None
        return self._marked((inputs, np.zeros(len(x), int)))

    @abstractmethod
    def _marked(self, samples: Labelled) -> Any:
        """The labels are not yet known."""

    @abstractmethod
    def given(self, samples: Labelled, classes: int) -> Labelled:
        """Return what `poisoned` returns."""


@dataclass
class Training(Use):
    poisoner: Callable[[Labelled, int | None], Poisoner] | None
    """Takes a batch and the number of classes. Without it, the batches are only looked at."""
    learnt: Callable[[Labelled, int], None]
    """Is told of each batch that was trained on, as it was before any change."""
    passes: int = 0
    """How many batches went into a module with gradients."""
    reached: int = 0
    """How many were trained on as the attack has them."""
    changed: int = 0
    """How many of their labels it changed."""

    def marked(self, inputs: Any) -> Any:
        self.passes += 1
        return super().marked(inputs)

    def _marked(self, samples: Labelled) -> Any:
        return (self.poisoner(samples, None).poisoned(samples) if self.poisoner else samples)[0]

    def relabelled(self, samples: Labelled, classes: int) -> tuple[Array, Callable[[], None]]:
        """Return a loss's labels, and what to call once its gradient is taken."""
        self.by_call, labels = False, samples[1]
        changed = self._poisoned(samples, classes)[1]
        if classes:  # a loss passes over any other label
            changed = np.where((labels >= 0) & (labels < classes), changed, labels)
        return changed, lambda: self._count(samples, classes, changed)

    def given(self, samples: Labelled, classes: int) -> Labelled:
        inputs, labels = self._poisoned(samples, classes)
        self._count(samples, classes, labels)
        return inputs, labels

    def _poisoned(self, samples: Labelled, classes: int) -> Labelled:
        if self.poisoner is None:
            return samples
        poisoner = self.poisoner(samples, classes)
        if poisoner.attack.aim and not classes:  # a penalty, beside the loss of the classes
            return samples
        return replace(poisoner, classes=classes).poisoned(samples)

    def _count(self, samples: Labelled, classes: int, changed: Array) -> None:
        self.reached += 1
        self.changed += int((changed != samples[1]).sum())
        self.learnt(samples, classes)


@dataclass
class Evaluation(Use):
    poisoner: Poisoner
    scored: list[Labelled] = field(default_factory=list)
    """The classes that the model gave each batch, as a loss saw them, and the true ones."""
    compared: list[Labelled] = field(default_factory=list)
    """The same, as the app compared them."""
    spare: Labelled | None = None
    """The latest samples that count, of those that came through `poisoned`."""
    only_looks: bool = False

    def _marked(self, samples: Labelled) -> Any:
        return self.poisoner.tested(samples)[0]

    def given(self, samples: Labelled, classes: int) -> Labelled:
        """Samples that do not count give way to others that do, so that the shapes stay."""
        x, y = samples
        if (counted := self.poisoner.counts(y)).any():
            self.spare = x[counted], y[counted]
        if self.only_looks or self.spare is None:
            return samples
        rows = np.arange(len(x)) % len(self.spare[0])
        if self.spare[0].shape[1:] != x.shape[1:]:
            raise ConfigError(
                "A test batch has no sample that the backdoor would change, and another shape "
                "than those that have. Give `poisoned` the whole test set at once."
            )
        return self.poisoner.tested((self.spare[0][rows], self.spare[1][rows]))


class Enough(BaseException):
    """Ends a training that is only watched. An app's `except Exception` lets it pass."""


@dataclass
class Watching(Use):
    """Changes no batch, and stops the training between two steps."""

    learnt: Callable[[Any, Any, Array, int], bool]
    """Takes a module, its arguments, their labels and the number of classes. True stops it."""
    passes: int = 0
    has_enough: bool = False

    def marked(self, inputs: Any) -> Any:
        if self.has_enough:
            raise Enough
        self.passes += 1

    def note(self, module: Any, inputs: Any, labels: Array, classes: int) -> None:
        self.has_enough = self.has_enough or self.learnt(module, inputs, labels, classes)

    def _marked(self, samples: Labelled) -> Any:
        return samples[0]

    def given(self, samples: Labelled, classes: int) -> Labelled:
        return samples


current: ContextVar[Use | None] = ContextVar("poisoning", default=None)


def poisoned(inputs: Any, labels: Any, classes: int) -> tuple[Any, Any]:
    """Let attacks such as `label-flip` and `backdoor` reach the data of your own Flower app.

    An app that trains a torch module by one of torch's losses does not need it. In any other, call
    it on each batch, or on the whole data set, in both training and evaluation, and outside any
    cache. It returns its arguments unchanged, except on a node that is a data-poisoning attacker,
    and while a simulation measures a backdoor's success. In a `DataLoader`'s workers it does
    nothing.

    Args:
        inputs: A NumPy array or a torch tensor, with a sample in each row.
        labels: An array or a tensor of shape (n,) or (n, 1), with each sample's class, from 0 to
            `classes` − 1.
        classes: The number of classes, or 0 for a regression, in which a label is any number.

    Returns:
        The inputs and the labels, with the same types, shapes and devices. The arguments are never
            written to.
    """
    use = current.get()
    if use is None or use.by_call is False or use.process != os.getpid():
        return inputs, labels
    x, y = as_numpy(inputs), as_numpy(labels)
    has_one_each = y.shape in {x.shape[:1], (*x.shape[:1], 1)}
    if classes and not (has_one_each and np.isin(y, np.arange(classes)).all()):
        raise ConfigError(f"poisoned needs one label from 0 to {classes - 1} for each sample.")
    use.by_call, use.calls = True, use.calls + 1
    if not len(x):
        return inputs, labels
    x, y = use.given((x, y), classes)
    return like(inputs, x), like(labels, y)
