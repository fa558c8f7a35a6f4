"""Cutting work into calls of the kernels that threads can share, by its size alone."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.rules.kernels import ranking
from bridge_flower.rules.kernels.blocks import BLOCK
from bridge_flower.rules.kernels.lanes import LINE
from bridge_flower.rules.kernels.networks import sorting_network, trimming_network

Call = Callable[[], bool]
"""It says whether all that it read was finite."""
Columns = tuple[int, int, int, int]
"""Where a mean's vectors start in a table, where the ranked ones end and all do, and its trim."""

_LEAST_PIECE, _MOST_PIECES = 8192, 32
_VALUES_IN_A_CALL = 2**20


def pieces(table: Indices, layers: Sequence[Vector]) -> Iterator[tuple[Indices, Vector]]:
    """Yield the addresses of each piece of some vectors, with that piece of `layers`."""
    for addresses, layer in zip(table, layers, strict=True):
        for start, end in _spans(layer.size):
            yield addresses + start * layer.itemsize, layer[start:end]


def trimming_calls(table: Indices, columns: list[Columns], means: list[Vector]) -> list[Call]:
    """Return the calls that put each trimmed mean into its row of each layer of `means`."""
    calls: list[Call] = []
    for addresses, mean in zip(table, means, strict=True):
        jobs, base = defaultdict(list), mean.ctypes.data
        size = mean.shape[1] * mean.itemsize
        for row, (start, ranked_end, end, trim) in enumerate(columns):
            sieved = trim <= ranking.MAX_SIEVE_TRIM and size >= LINE
            shape = (trim,) if sieved else (trim, ranked_end - start, end - start)
            jobs[shape].append((start, ranked_end, end, base + row * size))
        for shape, alike in jobs.items():
            kernel = ranking.sieve(*shape) if len(shape) == 1 else _ranker(*shape)
            calls += _cut(kernel, addresses, np.array(alike, np.intp), mean[0])
    return calls


def near_median_calls(table: Indices, count: int, result: list[Vector]) -> list[Call]:
    rows, calls = table.shape[1], []
    kept = np.arange(count, dtype=np.uint32)
    kernel = partial(ranking.ranked_means, sorting_network(rows), kept, True)
    for addresses, out in zip(table, result, strict=True):
        calls += _cut(kernel, addresses, np.array([(0, rows, rows, out.ctypes.data)], np.intp), out)
    return calls


def _ranker(trim: int, ranked: int, rows: int) -> Callable[..., bool]:
    kept = np.array([*range(trim, ranked - trim), *range(ranked, rows)], np.uint32)
    return partial(ranking.ranked_means, trimming_network(ranked, trim), kept, False)


def _cut(
    kernel: Callable[..., bool], addresses: Indices, jobs: Indices, like: Vector
) -> list[Call]:
    step = max(1, _VALUES_IN_A_CALL // max(1, like.size * int(jobs[0, 2] - jobs[0, 0])))
    return [
        partial(kernel, addresses, jobs[first : first + step], start, like[start:end])
        for first in range(0, len(jobs), step)
        for start, end in _spans(like.size)
    ]


def _spans(size: int) -> Iterator[tuple[int, int]]:
    count = max(1, min(size // _LEAST_PIECE, _MOST_PIECES))
    starts = [k * size // count // BLOCK * BLOCK for k in range(count)]
    return zip(starts, [*starts[1:], size], strict=True)
