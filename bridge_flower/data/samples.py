"""Samples in memory, wherever they came from."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import Indices, Mask, Vector

Labels = NDArray[Any]
"""A class for each sample, as int64; or for a regression, a row of float32 for each."""
Change = Callable[[tuple[Any, Labels]], tuple[Any, Labels]]
"""Makes other inputs and labels from some samples', as an attack does."""

_SAMPLES_AT_ONCE = 512


@dataclass(frozen=True)
class Samples:
    """Images stay as bytes, a quarter the size of floats, until a batch of them is taken."""

    inputs: NDArray[Any]
    """A row or an array for each sample. Images are (samples, channels, height, width)."""
    labels: Labels
    white: int
    """What an input is divided by."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one sample."""
        return self.inputs.shape[1:]

    def only(self, kept: Mask) -> "Samples":
        return Samples(self.inputs[kept], self.labels[kept], self.white)

    def stored(self, rows: Indices) -> tuple[Any, Labels]:
        """Return some rows' inputs and labels, as a `Change` gets them."""
        return self.inputs[rows], self.labels[rows]

    def changed(self, rows: Indices, change: Change) -> "Samples":
        return Samples(*change(self.stored(rows)), self.white)

    def digest(self) -> str:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256(self.inputs.data)
        digest.update(self.labels.data)
        return f"{len(self)} samples, {digest.hexdigest()[:16]}"

    def take(self, rows: Indices) -> tuple[Vector, Labels]:
        """Return copies of some rows' inputs, with pixels from 0 to 1, and of their labels."""
        return self.scaled(self.inputs[rows]), self.labels[rows]

    def scaled(self, x: NDArray[Any]) -> Vector:
        return x if self.white == 1 else x * np.float32(1 / self.white)

    def batches(self, rows: Indices) -> Iterator[tuple[Vector, Labels]]:
        """As `take`, in pieces of bounded memory."""
        for start in range(0, len(rows), _SAMPLES_AT_ONCE):
            yield self.take(rows[start : start + _SAMPLES_AT_ONCE])


def row_weights(x: Vector, limit: float) -> Vector:
    """Return the weights of some rows in the gradient of a linear model.

    A row adds its squared length, with 1 for the bias, to the curvature of the loss. One whose
    squared length is over `limit` counts for so much less that it adds only `limit`.
    """
    weights: Vector = np.minimum(1, limit / squared_lengths(x)).astype(np.float32)
    return weights


def squared_lengths(x: Vector) -> NDArray[np.float64]:
    squares: NDArray[np.float64] = np.square(x.reshape(len(x), -1), dtype=np.float64).sum(axis=1)
    return 1 + squares


@dataclass(frozen=True)
class Dataset:
    train: Samples
    test: Samples
    classes: int = 10
    """0 for a regression."""
    owners: Mapping[str, Indices] = field(default_factory=dict)
    """Where each node has a file or a site of its own: the training rows of each, by its name."""
    legend: Mapping[str, list[str]] = field(default_factory=dict)
    """The user's names for the `classes`, the `features` and the `sites`."""
    scaling: Mapping[str, Vector] = field(default_factory=dict)
    """The `x.mean`, `x.scale`, `y.mean` and `y.scale` by which a table was standardised. Before
    that, its missing cells were given `x.fill`, and it was clipped to `x.low` and `x.high`."""
    warnings: Sequence[str] = ()
    row_limit: float = math.inf
    """See `row_weights`."""
    trusted: Samples | None = None
    """Those of the user's own file, which are neither trained nor tested on."""

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one sample."""
        return self.train.shape

    @property
    def outputs(self) -> int:
        return self.classes or self.train.labels.shape[1]
