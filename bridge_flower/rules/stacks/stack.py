"""What the rules compute from a sequence of vectors, without copying them into one matrix.

`ArrayStack` does it for NumPy arrays and `TensorStack` for torch tensors. `backends.stack_of`
chooses between them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.common.gpu import beside, joined, typed_as

Layers = list[Vector]
"""One vector, as the flat floating-point arrays or tensors that it is stored in."""

VAST = 1e300
"""A squared distance between float64 vectors is cut off here, so that sums of them stay finite."""


class NotFiniteError(ArithmeticError):
    """An unchecked stack holds NaN or infinity."""


class Trim(NamedTuple):
    """A mean of each coordinate, without the `trim` least and greatest values of `ranked`."""

    ranked: "Stack"
    trim: int
    exempt: "Stack | None" = None
    """Vectors that are not ranked, and so always count."""


class Stack(ABC):
    """A sequence of vectors. Taking some of them, or joining two stacks, copies no values.

    A result as long as a vector stays where the vectors are. One with a number for each vector,
    or for each pair, is a NumPy array.
    """

    __slots__ = ("_vectors",)
    _vectors: Sequence[Layers]

    @classmethod
    @abstractmethod
    def of(cls, vectors: Iterable[Sequence[Vector]], *, unchecked: bool = False) -> Self:
        """Stack one or more vectors of the same layout.

        They must be finite, unless they are `unchecked`. Then a trimmed mean or the squared
        distances, which read every value anyway, raise `NotFiniteError` if they are not.
        """

    @staticmethod
    @abstractmethod
    def is_finite(layer: Vector) -> bool: ...

    def __len__(self) -> int:
        return len(self._vectors)

    def __getitem__(self, index: int) -> Layers:
        return self._vectors[index]

    @abstractmethod
    def __add__(self, other: "Stack") -> Self: ...

    @abstractmethod
    def take(self, indices: Indices) -> Self: ...

    @abstractmethod
    def copy_of(self, index: int) -> Layers: ...

    @abstractmethod
    def matrix(self) -> Vector:
        """Return a copy with one row for each vector."""

    @classmethod
    @abstractmethod
    def share_distances(cls, groups: Sequence[Sequence["Stack"]]) -> None:
        """Note that the stacks of each group may be joined, and asked for their distances."""

    def trimmed_mean(self, trim: int, exempt: "Stack | None" = None) -> Layers:
        return self.trimmed_means([Trim(self, trim, exempt)])[0]

    @classmethod
    @abstractmethod
    def trimmed_means(cls, trims: Sequence[Trim]) -> list[Layers]:
        """Take one or more trimmed means at once. All their vectors have the same layout."""

    def median(self) -> Layers:
        return self.trimmed_mean((len(self) - 1) // 2)

    @abstractmethod
    def mean_near_median(self, count: int) -> Layers:
        """Average, in each coordinate, the `count` values closest to the median."""

    @abstractmethod
    def weighted_sum(self, weights: Vector) -> Layers: ...

    def mean(self, weights: Vector | None = None) -> Layers:
        weights = np.ones(len(self)) if weights is None else weights
        return self.weighted_sum(weights / weights.sum())

    def deviation_from(self, centre: Layers) -> Layers:
        """Return the root mean square difference from a vector, in each coordinate."""
        raise NotImplementedError("only attacks ask for this, and they see arrays")

    @abstractmethod
    def inner_products(self, centre: Layers, u: Layers, v: Layers) -> Vector:
        """Return z·z, z·u and z·v for each z = vector − centre, and a last row u·u, u·v, v·v."""

    @abstractmethod
    def squared_distances(self) -> Vector:
        """Return the symmetric matrix of squared Euclidean distances, over all layers."""

    @abstractmethod
    def distances_to(self, point: Layers) -> Vector:
        """Return each vector's Euclidean distance from a point, or infinity if it overflows."""

    @abstractmethod
    def column_peaks(
        self, centre: Layers, matrices: Sequence[Indices], scale: float, floor: float, b: int
    ) -> tuple[Vector, Vector]:
        """Measure the columns of Z = scale (matrix − centre), in each matrix of each vector.

        `matrices` has a table for each layer. Its rows are a matrix's start, height and width, and
        whether it is stored column by column. A column's scale is its (b + 1)-th largest squared
        length among the vectors, plus `floor` times its height.

        Return Σ (squared length / scale)² over the columns, with a row for each matrix, and each
        vector's sum of all its squared lengths.
        """

    @abstractmethod
    def max_differences_from(self, point: Layers) -> Vector:
        """Return each vector's distance from a point in the ∞-norm."""

    def krum_order(self, b: int, count: int, *, squared: bool, exempt: int = 0) -> Indices:
        """Return the first `count` vectors that Krum picks, each leaving the pool in turn.

        The last `exempt` vectors count as others' neighbours, but are never picked.
        """
        from bridge_flower.rules.kernels.pairs import krum_order

        candidates = len(self) - exempt
        if count > candidates:
            raise ValueError(f"cannot pick {count} of {candidates} vectors")
        distances = self.squared_distances()
        scored = distances if squared else np.sqrt(distances)
        return krum_order(scored, scored[:candidates].argsort(axis=1), b, count)


def check_trims(trims: Sequence[Trim]) -> None:
    """Raise `ValueError` unless each trimmed mean has a value left to average."""
    for ranked, trim, exempt in trims:
        if not 0 <= 2 * trim <= len(ranked._vectors) - (not exempt):
            raise ValueError(f"cannot trim {trim} from each end of {len(ranked)} vectors")


def flattened(layers: Layers) -> Vector:
    return layers[0] if len(layers) == 1 else joined(*layers)


def split_like(vector: Vector, like: Layers) -> Layers:
    """Cut a flat vector into layers of these lengths, types and devices."""
    ends = accumulate(map(len, like))
    return [
        typed_as(beside(vector[end - len(layer) : end], layer), layer)
        for end, layer in zip(ends, like, strict=True)
    ]
