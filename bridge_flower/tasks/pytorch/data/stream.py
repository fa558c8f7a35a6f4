"""Samples that stay in the user's `Dataset`, and are read batch by batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import ConfigError, Indices, Vector, users_code
from bridge_flower.data.assembly import places_among
from bridge_flower.data.own_data import checked_samples
from bridge_flower.data.samples import Change, Labels, Samples
from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.torch_state import seeded

Read = Callable[[Indices], TorchBatch]
"""Reads the samples at some places of a `Dataset`."""


class LabelRange(NamedTuple):
    """What tells classes from numbers, where a sample has several labels."""

    least: float = np.inf
    most: float = -np.inf
    whole: bool = True
    one_hot: bool = True

    def including(self, y: NDArray[Any]) -> "LabelRange":
        least, most = min(self.least, float(y.min())), max(self.most, float(y.max()))
        one_hot = self.one_hot and y.ndim == 2 and bool((y.sum(axis=1) == 1).all())
        return LabelRange(least, most, self.whole and not (y % 1).any(), one_hot)

    @property
    def binary(self) -> bool:
        return self.whole and (self.least, self.most) == (0, 1)


@dataclass(frozen=True)
class Streamed(Samples):
    """Here `inputs` holds only each sample's place in the `Dataset`.

    `labels` serves to divide the samples among the nodes. Training reads the labels anew, since a
    random transform may change them.
    """

    read: Read
    sample_shape: tuple[int, ...]
    label_range: LabelRange
    classes: NDArray[Any] | None
    """The label that stands for each class, where a sample has one class."""
    checksum: str
    change: Change | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sample_shape

    def digest(self) -> str:
        return f"{len(self)} samples, {self.checksum[:16]}"

    def stored(self, rows: Indices) -> tuple[Any, Any]:
        batch = replace(self, white=1).batch(rows, 0)
        return batch.inputs if batch.array is None else batch.array, batch.labels

    def changed(self, rows: Indices, change: Change) -> Self:
        return replace(self, inputs=self.inputs[rows], labels=self.labels[rows], change=change)

    def take(self, rows: Indices) -> tuple[Vector, Labels]:
        """Only a trusted file is held against these samples as arrays."""
        batch = self.batch(rows, 0)
        if batch.array is None or batch.labels is None:
            raise ConfigError(
                "The task's batches are not pairs of arrays, as a file's are. Set trusted to a "
                "number of its samples."
            )
        return batch.array, batch.labels

    def batch(self, rows: Indices, seed: int | None) -> TorchBatch:
        """Read some rows. Whatever the data set draws at random depends on the seed alone."""
        with seeded(seed), users_code("The task's data"):
            batch = self.read(self.inputs[rows, 0])
        x, y = batch.array, batch.labels
        if y is not None and self.classes is not None:
            y = _numbered(y.ravel(), self.classes)
        if x is None:
            if self.change and y is not None:
                inputs, y = self.change((batch.inputs, y))
                batch = replace(batch, inputs=inputs)
            return replace(batch, labels=y)
        x = checked_inputs(x)
        if self.change and y is not None:
            x, y = self.change((x, y))
        x = x if self.white == 1 else x * np.float32(1 / self.white)
        return replace(batch, count=len(x), inputs=(x,), labels=y)


def batch_of(samples: Samples, rows: Indices, seed: int | None) -> TorchBatch:
    if isinstance(samples, Streamed):
        return samples.batch(rows, seed)
    x, y = samples.take(rows)
    return TorchBatch(len(rows), (x,), y)


def checked_inputs(x: NDArray[Any]) -> NDArray[Any]:
    """Return an array of inputs in the form that samples in memory have."""
    return checked_samples("In a batch of the task's data", x, np.zeros(len(x)), tokens=True).inputs


def _numbered(y: NDArray[Any], classes: NDArray[Any]) -> NDArray[np.int64]:
    if classes.dtype.kind in "SUT":
        numbers = places_among(y.astype(str), classes.tolist())
    else:
        numbers = np.where(np.isin(y, classes), classes.searchsorted(y), -1)
    if (numbers < 0).any():
        raise ConfigError(
            f"The task's data gave the label {y[numbers.argmin()]}, which no sample had at the "
            "start of the run. Keep the classes fixed."
        )
    return numbers
