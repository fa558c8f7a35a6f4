"""What a scan and a repair need to know of a kind of input."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from bridge_flower.tasks.pytorch.data.batches import TorchBatch, as_array, leaves, mapped
from bridge_flower.tasks.repair.classifier import Classifier


class Guesses(NamedTuple):
    """Some guesses at a trigger, one in each row."""

    where: Tensor
    what: Tensor

    def at(self, rows: Tensor) -> "Guesses":
        return Guesses(self.where[rows], self.what[rows])


@dataclass(frozen=True)
class Inputs(ABC):
    """All its draws are from torch's global generator."""

    place: int
    """Which of a batch's inputs a trigger would mark."""

    @abstractmethod
    def guesses(self, count: int, size: float = 1) -> Guesses:
        """Return random triggers, of each style in turn. A lower `size` gives slighter ones."""

    @abstractmethod
    def scores(
        self, classifier: Classifier, batch: TorchBatch, guesses: Guesses
    ) -> tuple[Tensor, Tensor]:
        """Mark an equal run of rows with each guess. Return the logits, and what to follow."""

    @abstractmethod
    def improved(self, guesses: Guesses, gradient: Tensor, step: float) -> Guesses:
        """Move up the gradient by what `scores` gave. A `step` of 1 spans all values."""

    def varied(self, batch: TorchBatch, labels: Tensor) -> tuple[TorchBatch, Tensor]:
        """Return new samples that are like these, and their labels, as a chance of each class."""
        return batch, labels

    def values(self, batch: TorchBatch) -> Tensor:
        return torch.tensor(as_array(leaves(batch.inputs)[self.place]))

    def with_values(self, batch: TorchBatch, values: Tensor) -> TorchBatch:
        places = count()
        inputs = mapped(batch.inputs, lambda old: values if next(places) == self.place else old)
        return replace(batch, inputs=inputs)
