"""Vectors of one layout, left where they lie, and what the rules compute from them."""

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import Indices, Vector
from bridge_flower.rules.networks import sorting_network, trimming_network

Layers = list[Vector]
"""One vector, as the flat floating-point arrays that it is stored in."""

# Below this, squares of float32 differences have lost digits to underflow.
_TINY = 1e-30


def _kernels() -> ModuleType:
    """Import numba at first use: naming a rule should cost nothing."""
    from bridge_flower.rules import kernels

    return kernels


def _readable(layer: Vector) -> Vector:
    """Return a layer as the kernels read it: contiguous, aligned, and float32 or float64."""
    return np.require(layer, np.float64 if layer.itemsize > 4 else np.float32, ["C", "A"])


def is_finite(layer: Vector) -> bool:
    return bool(_kernels().all_finite(_readable(layer).reshape(-1)))


class Stack:
    """A sequence of vectors. Taking some of them, or joining two stacks, copies no values."""

    __slots__ = ("_addresses", "_vectors")

    def __init__(self, vectors: list[Layers], addresses: Indices) -> None:
        self._vectors = vectors  # also keeps alive the memory that the addresses point to
        self._addresses = addresses  # one row for each layer, one column for each vector

    @classmethod
    def of(cls, vectors: Iterable[Sequence[Vector]]) -> Self:
        """Stack one or more vectors of the same layout."""
        readable = [[_readable(layer).reshape(-1) for layer in vector] for vector in vectors]
        if len({_layout(vector) for vector in readable}) != 1:
            raise ValueError("a stack needs one or more vectors of the same layout")
        addresses = [[layer.ctypes.data for layer in vector] for vector in readable]
        return cls(readable, np.array(addresses, np.intp).T.copy())

    def __len__(self) -> int:
        return len(self._vectors)

    def __getitem__(self, index: int) -> Layers:
        return self._vectors[index]

    def __add__(self, other: "Stack") -> "Stack":
        if self and other and _layout(self[0]) != _layout(other[0]):
            raise ValueError("only stacks of the same layout can be joined")
        addresses = np.concatenate([self._addresses, other._addresses], axis=1)
        return Stack(self._vectors + other._vectors, addresses)

    def take(self, indices: Indices) -> "Stack":
        vectors = [self._vectors[index] for index in indices.tolist()]
        return Stack(vectors, self._addresses.take(indices, axis=1))

    def copy_of(self, index: int) -> Layers:
        return [layer.copy() for layer in self[index]]

    def trimmed_mean(self, trim: int, exempt: int = 0) -> Layers:
        """Average each coordinate without its `trim` least and greatest values.

        The last `exempt` vectors are not ranked, and so always count.
        """
        ranked = len(self) - exempt
        kept = [*range(trim, ranked - trim), *range(ranked, len(self))]
        return self._ranked_mean(trimming_network(ranked, trim), kept, near_median=False)

    def median(self) -> Layers:
        return self.trimmed_mean((len(self) - 1) // 2)

    def mean_near_median(self, count: int) -> Layers:
        """Average, in each coordinate, the `count` values closest to the median."""
        return self._ranked_mean(sorting_network(len(self)), range(count), near_median=True)

    def weighted_sum(self, weights: Vector) -> Layers:
        if weights.shape != (len(self),):
            raise ValueError(f"{len(self)} vectors need as many weights, not {weights.shape}")
        return self._by_layer(_kernels().weighted_sum, weights)

    def squared_distances(self) -> Vector:
        """Return the symmetric matrix of squared Euclidean distances, over all layers."""
        kernels = _kernels()
        lower = np.zeros((len(self), len(self)))
        for addresses, like in zip(self._addresses, self[0], strict=True):
            kernels.add_squared_distances(addresses, like, lower)
        out_of_range = np.tril((lower < _TINY) | np.isinf(lower), -1)
        for i, j in zip(*np.nonzero(out_of_range), strict=True):
            lower[i, j] = sum(map(kernels.wide_squared_distance, self[i], self[j]))
        return lower + lower.T

    def krum_order(self, b: int, count: int, *, squared: bool, exempt: int = 0) -> Indices:
        """Return the first `count` vectors that Krum picks, each leaving the pool in turn.

        The last `exempt` vectors count as others' neighbours, but are never picked.
        """
        candidates = len(self) - exempt
        if count > candidates:
            raise ValueError(f"cannot pick {count} of {candidates} vectors")
        distances = self.squared_distances()
        scored = distances if squared else np.sqrt(distances)
        picks: Indices = _kernels().krum_order(scored, candidates, b, count)
        return picks

    def _ranked_mean(
        self, network: NDArray[np.uint32], kept: Sequence[int], near_median: bool
    ) -> Layers:
        if not 0 < len(kept) <= len(self):
            raise ValueError(f"cannot average {len(kept)} of {len(self)} vectors")
        wires = np.array(kept, np.uint32)
        return self._by_layer(_kernels().ranked_mean, network, wires, near_median)

    def _by_layer(self, kernel: Any, *arguments: object) -> Layers:
        result = [np.empty_like(layer) for layer in self[0]]
        for addresses, out in zip(self._addresses, result, strict=True):
            kernel(addresses, *arguments, out)
        return result


def _layout(vector: Layers) -> tuple[tuple[int, int], ...]:
    return tuple([(layer.size, layer.itemsize) for layer in vector])
