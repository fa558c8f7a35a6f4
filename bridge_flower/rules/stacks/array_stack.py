"""A stack of NumPy arrays, for the compiled kernels."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.common.threads import run_in_threads
from bridge_flower.rules.kernels import pairs, ranking, sums
from bridge_flower.rules.kernels.columns import add_column_peaks
from bridge_flower.rules.kernels.lanes import LINE
from bridge_flower.rules.kernels.networks import sorting_network, trimming_network
from bridge_flower.rules.stacks.calls import Call, cut_into_calls, pieces
from bridge_flower.rules.stacks.distances import Distances, all_strips, strips_within
from bridge_flower.rules.stacks.shortlist import LEAST_VALUES, LEAST_VECTORS, shortlist
from bridge_flower.rules.stacks.stack import (
    VAST,
    Layers,
    NotFiniteError,
    Stack,
    check_trims,
)

Layout = tuple[tuple[int, int], ...]
"""The size of each layer, and the bytes in one of its values."""
Columns = tuple[int, int, int, int]
"""Where a mean's vectors start in a table, where the ranked ones end and all do, and its trim."""

_DENSE = 8
"""If the average pair is in so many groups, finding the pairs that are in none does not pay."""


class ArrayStack(Stack):
    """The kernels read the vectors in place, from a table of their addresses."""

    __slots__ = ("_addresses", "_layout", "_shared_distances", "_unchecked")
    _addresses: Indices
    """One row for each layer, and one column for each vector. `_vectors` keeps the memory alive."""
    _layout: Layout
    _unchecked: bool
    """Whether the vectors may hold NaN or infinity."""
    _shared_distances: "_SharedDistances | None"
    """The cache that `share_distances` gives to all the stacks of an exchange, and that goes with
    the last of them."""

    def __init__(
        self,
        vectors: Sequence[Layers],
        addresses: Indices,
        layout: Layout,
        unchecked: bool = False,
        shared: "_SharedDistances | None" = None,
    ) -> None:
        self._vectors, self._addresses = vectors, addresses
        self._layout, self._unchecked, self._shared_distances = layout, unchecked, shared

    @classmethod
    def of(cls, vectors: Iterable[Sequence[Vector]], *, unchecked: bool = False) -> Self:
        readable = [[_readable(layer) for layer in vector] for vector in vectors]
        layouts = set(map(_layout_of, readable))
        if len(layouts) != 1:
            raise ValueError("a stack needs one or more vectors of the same layout")
        addresses = [layer.ctypes.data for vector in readable for layer in vector]
        table = np.array(addresses, np.intp).reshape(len(readable), -1).T.copy()
        return cls(readable, table, layouts.pop(), unchecked)

    @staticmethod
    def is_finite(layer: Vector) -> bool:
        return sums.all_finite(_readable(layer))

    def __add__(self, other: Stack) -> Self:
        if not isinstance(other, ArrayStack) or self._layout != other._layout:
            raise ValueError("only stacks of the same layout can be joined")
        return type(self)(
            [*self._vectors, *other._vectors],
            np.concatenate([self._addresses, other._addresses], axis=1),
            self._layout,
            self._unchecked or other._unchecked,
            self._shared_distances if self._shared_distances is other._shared_distances else None,
        )

    def take(self, indices: Indices) -> Self:
        vectors = _View(self._vectors.__getitem__, indices.tolist())
        addresses = self._addresses.take(indices, axis=1)
        return type(self)(vectors, addresses, self._layout, self._unchecked, self._shared_distances)

    def copy_of(self, index: int) -> Layers:
        return [layer.copy() for layer in self[index]]

    def matrix(self) -> Vector:
        shape = len(self), self._size
        layers = [layer for vector in self._vectors for layer in vector]
        return np.concatenate(layers or [np.empty(0, np.float32)]).reshape(shape)

    @classmethod
    def share_distances(cls, groups: Sequence[Sequence[Any]]) -> None:
        shared = _SharedDistances(groups)
        for group in groups:
            for stack in group:
                stack._shared_distances = shared

    @classmethod
    def trimmed_means(cls, trims: Sequence[Any]) -> list[Layers]:
        """Put the addresses of all the vectors in one table, and run the kernels over it."""
        check_trims(trims)
        tables, columns, end = [], [], 0
        first = trims[0].ranked
        for ranked, trim, exempt in trims:
            start = end
            for stack in (ranked, exempt) if exempt is not None else (ranked,):
                if stack._layout != first._layout:
                    raise ValueError("only stacks of the same layout can be averaged")
                tables.append(stack._addresses)
                end += len(stack._vectors)
            columns.append((start, start + len(ranked._vectors), end, trim))
        like = (trims[0].exempt or first)[0]
        means = [np.empty((len(trims), layer.size), layer.dtype) for layer in like]
        calls = _trimming_calls(np.concatenate(tables, axis=1), columns, means, first._unchecked)
        first._run(calls, end)
        return [[mean[row] for mean in means] for row in range(len(trims))]

    def mean_near_median(self, count: int) -> Layers:
        if not 0 < count <= len(self):
            raise ValueError(f"cannot average {count} of {len(self)} vectors")
        rows, kept = len(self), np.arange(count, dtype=np.uint32)
        kernel = partial(ranking.ranked_means, sorting_network(rows), kept, True)
        result, calls = self._blank(), []
        for addresses, out in zip(self._addresses, result, strict=True):
            job = np.array([(0, rows, rows, out.ctypes.data)], np.intp)
            calls += cut_into_calls(kernel, addresses, job, out)
        self._run(calls, rows)
        return result

    def weighted_sum(self, weights: Vector) -> Layers:
        if weights.shape != (len(self),):
            raise ValueError(f"{len(self)} vectors need as many weights, not {weights.shape}")
        result = self._blank()
        calls = [
            partial(sums.weighted_sum, weights, *piece) for piece in pieces(self._addresses, result)
        ]
        list(run_in_threads(calls, len(self) * self._size))
        return result

    def deviation_from(self, centre: Layers) -> Layers:
        result = self._blank()
        for layers in zip(self._addresses, self._alike(centre), result, strict=True):
            sums.deviation(*layers)
        return result

    def squared_distances(self) -> Vector:
        if self._shared_distances and self._shared_distances.pays():
            return self._shared_distances.among(self._addresses[0])
        distances = Distances.measured(len(self), all_strips(len(self)), self._strip_distances)
        return distances.among(np.arange(len(self)))

    def krum_order(self, b: int, count: int, *, squared: bool, exempt: int = 0) -> Indices:
        candidates, shared = len(self) - exempt, self._shared_distances
        many = candidates >= LEAST_VECTORS and self._size >= LEAST_VALUES
        if many and count == 1 and not (shared and shared.pays()):
            # Any centre gives true bounds, and one amid the honest vectors gives tight ones.
            centre = self.take(np.linspace(0, len(self) - 1, 9, dtype=np.intp)).median()
            terms = max(1, candidates - b - 2)
            left = shortlist([*pieces(self._addresses, centre)], candidates, terms, squared)
            if len(left) == 1:
                return left
            if 2 * len(left) < candidates:
                kept, groups = self.take(left), np.array_split(range(len(self)), len(self) // 48)
                squares = np.hstack([kept._squared_distances_to(self.take(g)) for g in groups])
                scored = squares if squared else np.sqrt(squares)
                return left[pairs.least_score(np.sort(scored, axis=1), terms), None]
        return super().krum_order(b, count, squared=squared, exempt=exempt)

    def distances_to(self, point: Layers) -> Vector:
        squares, point = np.zeros(len(self)), self._alike(point)
        for addresses, layer in zip(self._addresses, point, strict=True):
            sums.add_squared_distances_to(addresses, layer, squares)
        for row, square in enumerate(squares.tolist()):
            if square < pairs.TINY or square == np.inf:
                squares[row] = sum(map(pairs.wide_squared_distance, self[row], point))
        return np.sqrt(squares)

    def inner_products(self, centre: Layers, u: Layers, v: Layers) -> Vector:
        products = np.zeros((len(self) + 1, 3))
        for addresses, *layers in zip(
            self._addresses, *map(self._alike, (centre, u, v)), strict=True
        ):
            sums.add_inner_products(addresses, layers[0], layers[1], layers[2], products)
        return products

    def column_peaks(
        self, centre: Layers, matrices: Sequence[Indices], scale: float, floor: float, b: int
    ) -> tuple[Vector, Vector]:
        peaks, totals = np.zeros((sum(map(len, matrices)), len(self))), np.zeros(len(self))
        rest = peaks
        for addresses, layer, table in zip(
            self._addresses, self._alike(centre), matrices, strict=True
        ):
            add_column_peaks(addresses, layer, table, scale, floor, b, rest, totals)
            rest = rest[len(table) :]
        return peaks, totals

    def max_differences_from(self, point: Layers) -> Vector:
        largest = np.zeros(len(self))
        for addresses, layer in zip(self._addresses, self._alike(point), strict=True):
            sums.raise_to_max_differences(addresses, layer, largest)
        return largest

    @property
    def _size(self) -> int:
        return sum(size for size, _ in self._layout)

    def _squared_distances_to(self, others: Self) -> Vector:
        """Return a row for each vector, with the very bits of `squared_distances`."""
        shorts = range(len(self), len(self) + len(others), pairs.SHORT)
        long, short = np.meshgrid(range(0, len(self), pairs.LONG), shorts)
        squares = (self + others)._strip_distances(np.column_stack([long.ravel(), short.ravel()]))
        by_row = squares.reshape(*long.shape, pairs.SHORT, pairs.LONG).transpose(1, 3, 0, 2)
        return by_row.reshape(-1, len(shorts) * pairs.SHORT)[: len(self), : len(others)]

    def _strip_distances(self, strips: Indices) -> Vector:
        calls = [
            partial(pairs.strip_distances, strips, *piece)
            for piece in pieces(self._addresses, self[0])
        ]
        squares = np.zeros((len(strips), pairs.SHORT, pairs.LONG))
        for part, finite in run_in_threads(calls, self._size * max(len(self), 2 * len(strips))):
            if self._unchecked and not finite:
                raise NotFiniteError
            squares += part
        for place in pairs.out_of_range(strips, squares, len(self)):
            strip, i, j = np.unravel_index(place, squares.shape)
            one, other = self[strips[strip, 1] + i], self[strips[strip, 0] + j]
            squares[strip, i, j] = sum(map(pairs.wide_squared_distance, one, other))
        return np.minimum(squares, VAST, out=squares)

    def _run(self, calls: Sequence[Call], vectors: int) -> None:
        for finite in run_in_threads(calls, vectors * self._size):
            if self._unchecked and not finite:
                raise NotFiniteError

    def _alike(self, vector: Layers) -> Layers:
        readable = [_readable(layer) for layer in vector]
        if _layout_of(readable) != self._layout:
            raise ValueError("the vector does not have the layout of the stack")
        return readable

    def _blank(self) -> Layers:
        return [np.empty_like(layer) for layer in self[0]]


class _View(Sequence[Layers]):
    """Vectors that are found only when they are asked for. The kernels need just the addresses."""

    __slots__ = ("_find", "_keys")

    def __init__(self, find: Callable[[Any], Layers], keys: Sequence[Any]) -> None:
        self._find, self._keys = find, keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: Any) -> Any:
        return self._find(self._keys[index])

    def __iter__(self) -> Iterator[Layers]:
        return map(self._find, self._keys)


class _SharedDistances:
    """The distances within some groups of flat vectors, each of which is known by its address."""

    _tried: bool
    """Whether `pays` has been called. Most rules never ask for distances."""
    _measured: tuple[Indices, Indices, Distances] | None
    """The vectors' sorted addresses, their rows, and their distances, from the first call of
    `pays` on. It stays None where sharing would cost more than it saves."""

    def __init__(self, groups: Sequence[Sequence[ArrayStack]]) -> None:
        # Not the stacks themselves, or only the cycle collector could free a round's vectors.
        self._groups = [[(stack._addresses, stack._vectors) for stack in group] for group in groups]
        self._layout = groups[0][0]._layout
        self._tried, self._measured = False, None

    def pays(self) -> bool:
        """Say whether sharing costs less than it would for each group to measure its own."""
        if not self._tried:
            self._measured, self._tried = self._measure(), True
        return self._measured is not None

    def among(self, addresses: Indices) -> Vector:
        """Return the distances of a part of one group."""
        assert self._measured
        known, rows, distances = self._measured
        return distances.among(rows[known.searchsorted(addresses)])

    def _measure(self) -> tuple[Indices, Indices, Distances] | None:
        groups = [np.concatenate([table[0] for table, _ in group]) for group in self._groups]
        known, firsts = np.unique(np.concatenate(groups), return_index=True)
        # In order of appearance, vectors that share an inbox mostly fall in one strip.
        order = firsts.argsort()
        rows = order.argsort()
        if sum(len(group) ** 2 for group in groups) >= _DENSE * len(rows) ** 2:
            keys = all_strips(len(rows))
        else:
            keys = strips_within([rows[known.searchsorted(group)] for group in groups], len(rows))
        # A shared pair costs more, since its rows are seldom in the nearest cache.
        if 2 * len(keys) > sum(len(all_strips(len(group))) for group in groups):
            return None
        vectors = [vector for group in self._groups for _, held in group for vector in held]
        distinct = [vectors[first] for first in firsts[order].tolist()]
        measure = ArrayStack(distinct, known[None, order], self._layout)._strip_distances
        return known, rows, Distances.measured(len(rows), np.sort(keys), measure)


def _trimming_calls(
    table: Indices, columns: list[Columns], means: list[Vector], checks: bool
) -> list[Call]:
    """Return the calls that put each trimmed mean into its row of each layer of `means`."""
    calls: list[Call] = []
    for addresses, mean in zip(table, means, strict=True):
        jobs, base = defaultdict(list), mean.ctypes.data
        size = mean.shape[1] * mean.itemsize
        for row, (start, ranked_end, end, trim) in enumerate(columns):
            # The sieve holds a few extremes in registers. More need a sorting network.
            sieved = trim <= ranking.MAX_SIEVE_TRIM and size >= LINE
            shape = (trim,) if sieved else (trim, ranked_end - start, end - start)
            jobs[shape].append((start, ranked_end, end, base + row * size))
        for shape, alike in jobs.items():
            kernel = ranking.sieve(shape[0], checks) if len(shape) == 1 else _network_kernel(*shape)
            calls += cut_into_calls(kernel, addresses, np.array(alike, np.intp), mean[0])
    return calls


def _network_kernel(trim: int, ranked: int, rows: int) -> Callable[..., bool]:
    kept = np.array([*range(trim, ranked - trim), *range(ranked, rows)], np.uint32)
    return partial(ranking.ranked_means, trimming_network(ranked, trim, rows), kept, False)


def _readable(layer: Vector) -> Vector:
    """Return a layer as the kernels read it: flat, aligned, and float32 or float64."""
    flat: Vector = np.ascontiguousarray(layer, np.float64 if layer.itemsize > 4 else np.float32)
    flat = flat if flat.ndim == 1 else flat.ravel()
    return flat if flat.flags.aligned else flat.copy()


def _layout_of(vector: Layers) -> Layout:
    return tuple([(layer.size, layer.itemsize) for layer in vector])
