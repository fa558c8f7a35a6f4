"""What a scan and a repair need to know of a kind of input."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from bridge_flower.attacks.triggers import main_array, with_array
from bridge_flower.common.gpu import as_numpy
from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.repair import Recovered
from bridge_flower.tasks.repair.classifier import Classifier


class Guesses(NamedTuple):
    """Some guesses at a trigger, one in each row."""

    where: Tensor
    what: Tensor

    def at(self, rows: Tensor) -> "Guesses":
        return Guesses(self.where[rows], self.what[rows])


class Effort(NamedTuple):
    steps: int
    batch: int
    """A repair's steps, and the clean samples in each."""
    each: int
    """The samples on which a guess is tried in a step."""
    guesses: int
    finalists: int
    """How many a scan begins with, and how many it goes on with for each class."""


class Inputs(ABC):
    """All its draws are from torch's global generator."""

    effort: ClassVar[Effort] = Effort(steps=400, batch=48, each=4, guesses=384, finalists=3)
    sizes: ClassVar[tuple[float, ...]] = tuple(2.0**-halvings for halvings in range(6))
    """Some clean models yield to any trigger of the full size, so a scan tries slighter ones."""

    @abstractmethod
    def guesses(self, count: int, size: float = 1) -> Guesses:
        """Return random triggers, of each style in turn. A lower `size` gives slighter ones."""

    @abstractmethod
    def scores(
        self, classifier: Classifier, batch: TorchBatch, guesses: Guesses
    ) -> tuple[Tensor, Tensor]:
        """Mark an equal run of rows with each guess. Return the logits, and what to follow."""

    @abstractmethod
    def improved(self, guesses: Guesses, gradient: Tensor, steps: Tensor) -> Guesses:
        """Move each guess up the gradient by what `scores` gave. A step of 1 spans all values."""

    @abstractmethod
    def trigger(self, guess: Guesses) -> Recovered:
        """Return a single guess in the form that the user gets."""

    def varied(self, batch: TorchBatch, labels: Tensor) -> tuple[TorchBatch, Tensor]:
        """Return new samples that are like these, and their labels, as a chance of each class."""
        return batch, labels


def values_in(batch: TorchBatch) -> Tensor:
    """Return the one among a batch's inputs that a trigger would mark."""
    return torch.tensor(as_numpy(main_array(batch.inputs)[1]))


def with_values(batch: TorchBatch, values: Tensor) -> TorchBatch:
    return replace(batch, inputs=with_array(batch.inputs, main_array(batch.inputs)[0], values))
