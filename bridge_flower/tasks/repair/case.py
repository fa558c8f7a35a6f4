"""A module with its clean samples, checked and divided, as a scan and a repair begin with them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from bridge_flower.common import ConfigError
from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.repair import Unrepairable
from bridge_flower.tasks.repair.classifier import Classifier, labels_of
from bridge_flower.tasks.repair.inputs import inputs_of
from bridge_flower.tasks.repair.inputs.base import Inputs
from bridge_flower.tasks.repair.samples import batches_in, joined, rows_of
from bridge_flower.tasks.torch_state import seeded

LEAST_SAMPLES = 50
HELD_OUT = 5
"""One in so many samples of each class only tests the result."""


@dataclass(frozen=True)
class Case:
    classifier: Classifier
    classes: int
    inputs: Inputs
    used: list[TorchBatch]
    held_out: list[TorchBatch]

    @classmethod
    def of(cls, module: nn.Module, groups: list[TorchBatch]) -> Self:
        labels = torch.cat([labels_of(group) for group in groups])
        classifier = Classifier.of(module, groups[0])
        classes = classifier.classes(groups[0])
        _check(labels, classes)
        shuffled = torch.randperm(len(labels))
        held = torch.zeros(len(labels), dtype=torch.bool)
        held[shuffled[labels[shuffled].argsort(stable=True)][HELD_OUT - 1 :: HELD_OUT]] = True
        held &= labels.bincount()[labels] > 1
        marks = [*zip(groups, torch.split(held, [group.count for group in groups]), strict=True)]
        used = [rows_of(group, ~mark.numpy()) for group, mark in marks if not mark.all()]
        held_out = [rows_of(group, mark.numpy()) for group, mark in marks if mark.any()]
        return cls(classifier, classes, inputs_of(classifier, groups), used, held_out)

    def drawn(self, count: int) -> TorchBatch:
        """Return some of the used samples, at random."""
        sizes = torch.tensor([float(group.count) for group in self.used])
        group = self.used[int(sizes.multinomial(1))]
        return rows_of(group, np.resize(torch.randperm(group.count).numpy(), count))


@contextmanager
def opened(module: Any, samples: Any, seed: int | None) -> Iterator[Case]:
    """The caller may have gradients off, and keeps its generators as they are."""
    if not isinstance(module, nn.Module) or (first := next(module.parameters(), None)) is None:
        raise ConfigError(f"Give a torch module that has parameters; got {module!r:.60}.")
    with seeded(seed):
        groups = joined(batches_in(samples))
    with seeded(seed, first.device), torch.inference_mode(False), torch.enable_grad():
        yield Case.of(module, groups)


def _check(labels: torch.Tensor, classes: int) -> None:
    if labels.max() >= classes:
        raise Unrepairable(
            f"A clean sample has the label {int(labels.max())}, but the module scores only the "
            f"classes 0 to {classes - 1}."
        )
    if len(labels) < LEAST_SAMPLES:
        raise Unrepairable(f"{LEAST_SAMPLES} clean samples are needed; there are {len(labels)}.")
    if lacking := (labels.bincount(minlength=classes) == 0).nonzero().ravel().tolist():
        raise Unrepairable(
            f"The clean samples lack class {lacking[0]}, which a repair would forget, and a scan "
            "would not try. Give samples of every class."
        )
