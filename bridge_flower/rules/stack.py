"""Vectors of one layout, left where they lie, and what the rules compute from them."""

from collections.abc import Iterable, Sequence
from functools import cache
from types import ModuleType
from typing import Self

import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.rules.networks import sorting_network, trimming_network

Layers = list[Vector]
"""One vector, as the flat floating-point arrays that it is stored in."""
Layout = tuple[tuple[int, int], ...]

# Below this, squares of float32 differences have lost digits to underflow.
_TINY = 1e-30
# A squared distance between float64 vectors is cut off here, so that sums of them stay finite.
_VAST = 1e300


@cache
def _kernels() -> ModuleType:
    """Import numba at first use: naming a rule should cost nothing."""
    from bridge_flower.rules import kernels

    return kernels


def _readable(layer: Vector) -> Vector:
    """Return a layer as the kernels read it: flat, aligned, and float32 or float64."""
    flat: Vector = np.ascontiguousarray(layer, "f8" if layer.itemsize > 4 else "f4").ravel()
    return flat if flat.flags.aligned else flat.copy()


def _layout_of(vector: Layers) -> Layout:
    return tuple([(layer.size, layer.itemsize) for layer in vector])


def is_finite(layer: Vector) -> bool:
    return bool(_kernels().all_finite(_readable(layer)))


class Stack:
    """A sequence of vectors. Taking some of them, or joining two stacks, copies no values."""

    __slots__ = ("_addresses", "_layout", "_vectors")

    def __init__(self, vectors: list[Layers], addresses: Indices, layout: Layout) -> None:
        self._vectors = vectors  # also keeps alive the memory that the addresses point to
        self._addresses = addresses  # one row for each layer, one column for each vector
        self._layout = layout

    @classmethod
    def of(cls, vectors: Iterable[Sequence[Vector]]) -> Self:
        """Stack one or more vectors of the same layout."""
        readable = [[_readable(layer) for layer in vector] for vector in vectors]
        layouts = set(map(_layout_of, readable))
        if len(layouts) != 1:
            raise ValueError("a stack needs one or more vectors of the same layout")
        addresses = [[layer.ctypes.data for layer in vector] for vector in readable]
        return cls(readable, np.array(addresses, np.intp).T.copy(), layouts.pop())

    def __len__(self) -> int:
        return len(self._vectors)

    def __getitem__(self, index: int) -> Layers:
        return self._vectors[index]

    def __add__(self, other: "Stack") -> "Stack":
        if self._layout != other._layout:
            raise ValueError("only stacks of the same layout can be joined")
        addresses = np.concatenate([self._addresses, other._addresses], axis=1)
        return Stack(self._vectors + other._vectors, addresses, self._layout)

    def take(self, indices: Indices) -> "Stack":
        vectors = [self._vectors[index] for index in indices.tolist()]
        return Stack(vectors, self._addresses.take(indices, axis=1), self._layout)

    def copy_of(self, index: int) -> Layers:
        return [layer.copy() for layer in self[index]]

    def matrix(self) -> Vector:
        """Return a copy with one row for each vector."""
        shape = len(self), sum(size for size, _ in self._layout)
        layers = [layer for vector in self._vectors for layer in vector]
        return np.concatenate(layers or [np.empty(0, np.float32)]).reshape(shape)

    def layers_of(self, row: Vector) -> Layers:
        """Return a copy of a row of `matrix`, in this stack's layout."""
        ends = np.cumsum([layer.size for layer in self[0]], dtype=int)
        pieces = np.split(row, ends)[:-1]
        return [piece.astype(like.dtype) for piece, like in zip(pieces, self[0], strict=True)]

    def trimmed_mean(self, trim: int, exempt: int = 0) -> Layers:
        """Average each coordinate without its `trim` least and greatest values.

        The last `exempt` vectors are not ranked, and so always count.
        """
        kernels, ranked = _kernels(), len(self) - exempt
        if not 0 <= 2 * trim <= min(ranked, len(self) - 1):
            raise ValueError(f"cannot trim {trim} from each end of {ranked} vectors")
        result = self._blank()
        for addresses, out in zip(self._addresses, result, strict=True):
            if trim <= kernels.MAX_SIEVE_TRIM and out.nbytes >= kernels.LINE:
                kernels.sieved_mean(addresses, ranked, trim, out)
            else:
                kept = np.array([*range(trim, ranked - trim), *range(ranked, len(self))], np.uint32)
                kernels.ranked_mean(addresses, trimming_network(ranked, trim), kept, False, out)
        return result

    def median(self) -> Layers:
        return self.trimmed_mean((len(self) - 1) // 2)

    def mean_near_median(self, count: int) -> Layers:
        """Average, in each coordinate, the `count` values closest to the median."""
        if not 0 < count <= len(self):
            raise ValueError(f"cannot average {count} of {len(self)} vectors")
        result, kept = self._blank(), np.arange(count, dtype=np.uint32)
        for addresses, out in zip(self._addresses, result, strict=True):
            _kernels().ranked_mean(addresses, sorting_network(len(self)), kept, True, out)
        return result

    def weighted_sum(self, weights: Vector) -> Layers:
        if weights.shape != (len(self),):
            raise ValueError(f"{len(self)} vectors need as many weights, not {weights.shape}")
        result = self._blank()
        for addresses, out in zip(self._addresses, result, strict=True):
            _kernels().weighted_sum(addresses, weights, out)
        return result

    def mean(self, weights: Vector | None = None) -> Layers:
        weights = np.ones(len(self)) if weights is None else weights
        return self.weighted_sum(weights / weights.sum())

    def deviation_from(self, centre: Layers) -> Layers:
        """Return the root mean square difference from a vector, in each coordinate."""
        result = self._blank()
        for layers in zip(self._addresses, self._alike(centre), result, strict=True):
            _kernels().deviation(*layers)
        return result

    def squared_distances(self) -> Vector:
        """Return the symmetric matrix of squared Euclidean distances, over all layers."""
        kernels = _kernels()
        lower = np.zeros((len(self), len(self)))
        for addresses, like in zip(self._addresses, self[0], strict=True):
            kernels.add_squared_distances(addresses, like, lower)
        for i, j in kernels.out_of_range(lower, _TINY).tolist():
            lower[i, j] = sum(map(kernels.wide_squared_distance, self[i], self[j]))
        return np.minimum(lower + lower.T, _VAST)

    def distances_to(self, point: Layers) -> Vector:
        """Return each vector's Euclidean distance from a point, or infinity if it overflows."""
        kernels, squares = _kernels(), np.zeros(len(self))
        point = self._alike(point)
        for addresses, layer in zip(self._addresses, point, strict=True):
            kernels.add_squared_distances_to(addresses, layer, squares)
        for row in np.flatnonzero((squares < _TINY) | np.isinf(squares)).tolist():
            squares[row] = sum(map(kernels.wide_squared_distance, self[row], point))
        return np.sqrt(squares)

    def bearings(self, centre: Layers, u: Layers, v: Layers) -> Vector:
        """Return z·z, z·u and z·v for each z = vector − centre, and a last row u·u, u·v, v·v."""
        products = np.zeros((len(self) + 1, 3))
        for layers in zip(self._addresses, *map(self._alike, (centre, u, v)), strict=True):
            _kernels().add_bearings(*layers, products)
        return products

    def max_differences_from(self, point: Layers) -> Vector:
        """Return each vector's distance from a point in the ∞-norm."""
        largest = np.zeros(len(self))
        for addresses, layer in zip(self._addresses, self._alike(point), strict=True):
            _kernels().raise_to_max_differences(addresses, layer, largest)
        return largest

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

    def _alike(self, vector: Layers) -> Layers:
        readable = [_readable(layer) for layer in vector]
        if _layout_of(readable) != self._layout:
            raise ValueError("the vector does not have the layout of the stack")
        return readable

    def _blank(self) -> Layers:
        return [np.empty_like(layer) for layer in self[0]]
