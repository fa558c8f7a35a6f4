"""The kinds of label that a module may learn. Each has its usual loss, and its way to be scored."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bridge_flower.common import Vector
from bridge_flower.common.gpu import download
from bridge_flower.data.assembly import CLASSIFICATION, MULTI_LABEL, MULTI_OUTPUT, REGRESSION
from bridge_flower.data.samples import Labels


@dataclass(frozen=True)
class Targets:
    """Labels that cannot be held against the output, or none at all. Only the loss is known."""

    classes: int = 0
    problem: ClassVar[str] = ""

    def labels(self, y: Tensor, logits: Any) -> Tensor:
        """Return a batch's labels in the form that a loss takes."""
        return y

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def measured(self, logits: Tensor, y: Tensor) -> tuple[Vector, Labels]:
        """Return a row of scores for each output, and the labels, as a `Meter` takes them."""
        raise NotImplementedError


@dataclass(frozen=True)
class Numbers(Targets):
    problem = REGRESSION

    def labels(self, y: Tensor, logits: Tensor) -> Tensor:
        return y.float().reshape(logits.shape)  # or torch would broadcast them

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return functional.mse_loss(logits, y)

    def measured(self, logits: Tensor, y: Tensor) -> tuple[Vector, Labels]:
        return _rows(logits).T, _rows(y)


@dataclass(frozen=True)
class Classes(Targets):
    """One class for each sample, and an output for each class."""

    problem = CLASSIFICATION

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(logits.reshape(len(y), -1), y)

    def measured(self, logits: Tensor, y: Tensor) -> tuple[Vector, Labels]:
        return _rows(logits.reshape(len(y), -1)).T, _rows(y).ravel()


@dataclass(frozen=True)
class OneHot(Classes):
    """As `Classes`, with each label written as a row that holds one 1."""

    problem = MULTI_OUTPUT

    def labels(self, y: Tensor, logits: Tensor) -> Tensor:
        return y.float()

    def measured(self, logits: Tensor, y: Tensor) -> tuple[Vector, Labels]:
        return super().measured(logits, y.argmax(dim=1))


@dataclass(frozen=True)
class MultiLabel(Numbers):
    """Each output answers a question of its own, with yes or no."""

    probabilities: bool = False
    """Whether the outputs are probabilities, and not logits."""
    problem = MULTI_LABEL

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        if self.probabilities:
            # A model that has diverged gives NaN, which torch's own function would refuse.
            return functional.binary_cross_entropy(logits.nan_to_num(0.5), y) + 0 * logits.sum()
        return functional.binary_cross_entropy_with_logits(logits, y)

    def measured(self, logits: Tensor, y: Tensor) -> tuple[Vector, Labels]:
        return super().measured(logits - 0.5 * self.probabilities, y)


@dataclass(frozen=True)
class OneLogit(MultiLabel):
    """Two classes, and one output."""

    problem = CLASSIFICATION

    def measured(self, logits: Tensor, y: Tensor) -> tuple[Vector, Labels]:
        margins, labels = super().measured(logits, y)
        return np.vstack([np.zeros_like(margins), margins]), labels.ravel().astype(np.int64)


@dataclass(frozen=True)
class Positions(Targets):
    """A class for each token or pixel. A label that is no class, such as −100, is passed over."""

    axis: int = -1
    """That of the classes, in the output."""
    shifted: bool = False
    """Whether each position predicts the label of the next."""
    problem = MULTI_OUTPUT

    def labels(self, y: Tensor, logits: Tensor) -> Tensor:
        return y.long().reshape(logits.select(self.axis, 0).shape)

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        logits, y = self._flat(logits, y)
        y = y.where(self._counts(y), -100)
        return functional.cross_entropy(logits, y, reduction="sum") / (y >= 0).sum().clamp(min=1)

    def measured(self, logits: Tensor, y: Tensor) -> tuple[Vector, Labels]:
        logits, y = (each.cpu() for each in self._flat(logits, y))
        counts = self._counts(y)
        return logits[counts].numpy().T, y[counts].numpy()

    def _counts(self, y: Tensor) -> Tensor:
        return (y >= 0) & (y < self.classes)

    def _flat(self, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if self.shifted:
            y = torch.cat([y[:, 1:], torch.full_like(y[:, :1], -100)], dim=1)
        return logits.movedim(self.axis, -1).reshape(-1, self.classes), y.reshape(-1)


def _rows(tensor: Tensor) -> Any:
    array: Any = download(tensor)
    return array.reshape(len(array) if array.ndim else 1, -1)
