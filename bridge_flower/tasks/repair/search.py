"""Guesses at a trigger, each of which climbs towards the class that it lifts most."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.repair import Unrepairable
from bridge_flower.tasks.repair.classifier import Classifier
from bridge_flower.tasks.repair.inputs.base import Guesses, Inputs

DECAY = 0.6
STEP = 0.25


@dataclass
class Search:
    inputs: Inputs
    guesses: Guesses
    lifts: Tensor
    """A running mean of how far each guess raises the chance of each class."""

    @classmethod
    def begin(cls, inputs: Inputs, classes: int, count: int, size: float = 1) -> Self:
        return cls(inputs, inputs.guesses(count, size), torch.zeros(count, classes))

    def step(
        self,
        classifier: Classifier,
        batch: TorchBatch,
        unmarked: Tensor,
        length: float = STEP,
        targets: Tensor | None = None,
    ) -> Tensor:
        """Try each guess on its share of a batch, and improve it. Return the marked rows' logits.

        `unmarked` has the rows' chances with no trigger.
        """
        logits, followed = self.inputs.scores(classifier, batch, self.guesses)
        runs = torch.unflatten(logits.log_softmax(1), 0, (len(self.lifts), -1))
        lifts = (runs.detach().exp() - unmarked.view_as(runs)).mean(1)
        self.lifts = lifts.lerp(self.lifts, DECAY)
        targets = self.lifts.argmax(1) if targets is None else targets
        gains = runs[torch.arange(len(runs)), :, targets]
        try:
            (gradient,) = torch.autograd.grad(gains.sum(), followed, retain_graph=True)
        except RuntimeError as error:
            raise Unrepairable(f"The module gives no gradient by its inputs ({error}).") from error
        shortfalls = 1 - gains.detach().exp().mean(1)  # a guess that works stays as it is
        self.guesses = self.inputs.improved(self.guesses, gradient, length * shortfalls)
        return logits

    def renew(self, rows: Tensor) -> None:
        """Replace some guesses by random ones of their styles."""
        for old, new in zip(self.guesses, self.inputs.guesses(len(self.lifts)), strict=True):
            old[rows] = new[rows]
        self.lifts[rows] = 0
