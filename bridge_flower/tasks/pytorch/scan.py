"""One pass over a `Dataset` before a run, for what must be known of it in advance."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import ConfigError, Indices, Mask
from bridge_flower.tasks.pytorch.batches import TorchBatch, leaves
from bridge_flower.tasks.pytorch.stream import LabelRange, Read, checked_inputs

_SAMPLES_AT_ONCE = 32
_MOST_LABEL_BYTES = 2**26


class Scan:
    """Keeps the labels, unless they are large or of varying size, and a checksum of the rest."""

    def __init__(self, read: Read, places: Indices, counted: Mask) -> None:
        """Only the samples that are `counted` enter the checksum, if they can be told apart."""
        self.checksum, self.label_range = hashlib.sha256(), LabelRange()
        self.shape: tuple[int, ...] = ()
        self.white = 1
        self._label_checksum = hashlib.sha256()
        self._labels: list[NDArray[Any]] | None = []
        self._means: list[NDArray[Any]] = []
        for start in range(0, len(places), _SAMPLES_AT_ONCE):
            group = slice(start, start + _SAMPLES_AT_ONCE)
            batch = read(places[group])
            self._add_inputs(batch, counted[group], first=not start)
            self._add_labels(batch, len(places))

    @property
    def width(self) -> int:
        """How many labels a sample has, or 0 if they were not kept."""
        return self._labels[0].shape[1] if self._labels else 0

    def labels(self, whole: bool) -> NDArray[Any]:
        """Return a row for each sample: its labels if they are wanted `whole`, or their mean."""
        if whole and self._labels:
            return np.concatenate(self._labels)
        self.checksum.update(self._label_checksum.digest())
        return np.concatenate(self._means)[:, None]

    def _add_inputs(self, batch: TorchBatch, counted: Mask, first: bool) -> None:
        if batch.array is None:
            arrays, texts = batch.arrays, [v for v in leaves(batch.inputs) if isinstance(v, str)]
            self.checksum.update(repr(texts).encode())
        else:
            arrays = [checked_inputs(batch.array)[counted]]
            self.white = 255 if arrays[0].dtype == np.uint8 else 1
        for array in arrays:
            self.checksum.update(array.tobytes())
        if first and arrays:
            self.shape = arrays[0].shape[1:]

    def _add_labels(self, batch: TorchBatch, total: int) -> None:
        y, means = batch.labels, np.zeros(batch.count)
        rows = y.reshape(len(y), -1) if y is not None and len(y) == batch.count else None
        if y is not None and y.size and y.dtype.kind in "if":
            if not np.isfinite(y).all():
                raise ConfigError("A label of the task's data is NaN or infinite. Leave it out.")
            self.label_range = self.label_range.including(y)
            self._label_checksum.update(y.tobytes())
            means = means if rows is None else rows.mean(axis=1)
        self._means.append(means)
        if rows is None or self.width not in (0, rows.shape[1]):
            self._labels = None
        elif self._labels is not None:
            fits = rows.shape[1] == 1 or rows[0].nbytes * total <= _MOST_LABEL_BYTES
            self._labels.append(rows.copy())
            self._labels = self._labels if fits else None
