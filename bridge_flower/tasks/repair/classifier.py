"""A user's module, as a function from a batch to a score for each class."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from bridge_flower.common import users_code
from bridge_flower.tasks.pytorch.calls import Call, logits_in
from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.pytorch.module.copying import copy_to_train
from bridge_flower.tasks.repair import Unrepairable
from bridge_flower.tasks.repair.samples import in_pieces, rows_of

_NEEDS_CLASSES = "Only a classifier with one class for each sample can be scanned or repaired."


@dataclass(frozen=True)
class Classifier:
    """It is a copy in evaluation mode, so that running statistics stay as they are."""

    module: nn.Module
    call: Call
    device: torch.device
    gives_chances: bool = False
    """Whether the module ends with a softmax or a sigmoid."""

    @classmethod
    def of(cls, module: nn.Module, batch: TorchBatch) -> Self:
        plain = cls(copy_to_train(module).eval(), Call(module), next(module.parameters()).device)
        with torch.no_grad(), users_code("The module, given the clean samples,"):
            output = plain._output(next(in_pieces(batch)))
        if not output.isfinite().all():
            raise Unrepairable("The module's scores hold NaN or infinity.")
        return replace(plain, gives_chances=_are_chances(output) and plain._keeps_to_chances(batch))

    def __call__(self, batch: TorchBatch) -> Tensor:
        """Return logits, with a column for each class."""
        output = self._output(batch)
        if not self.gives_chances:
            return output if output.shape[1] > 1 else functional.pad(output, (1, 0))
        chances = output if output.shape[1] > 1 else torch.cat([1 - output, output], 1)
        return (chances + 1e-20).log()

    def copy(self) -> Self:
        return replace(self, module=copy_to_train(self.module))

    @torch.no_grad()
    def classes(self, batch: TorchBatch) -> int:
        return self(rows_of(batch, slice(2))).shape[1]

    @torch.no_grad()
    def rightly_answered(self, batches: Sequence[TorchBatch]) -> list[TorchBatch]:
        pieces = (piece for batch in batches for piece in in_pieces(batch))
        found = (rows_of(p, (self(p).argmax(1) == labels_of(p)).numpy()) for p in pieces)
        return [batch for batch in found if batch.count]

    def accuracy(self, batches: Sequence[TorchBatch]) -> float:
        right = sum(batch.count for batch in self.rightly_answered(batches))
        return right / sum(batch.count for batch in batches)

    @torch.no_grad()
    def _keeps_to_chances(self, batch: TorchBatch) -> bool:
        """An untrained module's logits may look like chances, until its last array is moved."""
        moved = self.copy()
        for last in [p for p in moved.module.parameters() if p.requires_grad][-1:]:
            last.sub_(10)
        return _are_chances(moved._output(next(in_pieces(batch))))

    def _output(self, batch: TorchBatch) -> Tensor:
        output = logits_in(self.call(self.module, batch, self.device))
        if output is None or output.shape[:1] != (batch.count,) or output.squeeze().ndim > 2:
            raise Unrepairable(_NEEDS_CLASSES)
        return output.reshape(batch.count, -1).cpu()


def _are_chances(output: Tensor) -> bool:
    sums_to_one = output.shape[1] == 1 or bool(((output.sum(1) - 1).abs() < 0.01).all())
    return sums_to_one and output.equal(output.clamp(0, 1))


def labels_of(batch: TorchBatch) -> Tensor:
    """Return each sample's class. A label may also be a column, or one-hot."""
    if batch.labels is None:
        raise Unrepairable(_NEEDS_CLASSES)
    labels = batch.labels.reshape(batch.count, -1)
    if labels.dtype.kind not in "if" or (labels % 1).any() or labels.min() < 0:
        raise Unrepairable(f"{_NEEDS_CLASSES} Its labels are numbers from 0.")
    if labels.shape[1] > 1 and (labels.sum(axis=1) != 1).any():
        raise Unrepairable(_NEEDS_CLASSES)
    return torch.tensor(labels.argmax(axis=1) if labels.shape[1] > 1 else labels[:, 0]).long()
