"""Cutting work into calls of the kernels that threads can share, by its size alone."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

from bridge_flower.common import Indices, Vector
from bridge_flower.rules.kernels.blocks import BLOCK

Call = Callable[[], bool]
"""It says whether all that it read was finite."""

_LEAST_PIECE, _MOST_PIECES = 8192, 32
_VALUES_IN_A_CALL = 2**20


def pieces(table: Indices, layers: Sequence[Vector]) -> Iterator[tuple[Indices, Vector]]:
    """Yield the addresses of each piece of some vectors, with that piece of `layers`."""
    for addresses, layer in zip(table, layers, strict=True):
        for start, end in _spans(layer.size):
            yield addresses + start * layer.itemsize if start else addresses, layer[start:end]


def cut_into_calls(
    kernel: Callable[..., bool], addresses: Indices, jobs: Indices, like: Vector
) -> list[Call]:
    """Return calls of a kernel of `ranking` that together do all the jobs."""
    spans, rows = _spans(like.size), int(jobs[0, 2] - jobs[0, 0])
    step = max(1, _VALUES_IN_A_CALL * len(spans) // max(1, like.size * rows))
    return [
        partial(kernel, addresses, jobs[first : first + step], start, like[start:end])
        for start, end in spans  # nodes share vectors, so their piece may still be in the cache
        for first in range(0, len(jobs), step)
    ]


@lru_cache(maxsize=1024)
def _spans(size: int) -> list[tuple[int, int]]:
    count = max(1, min(size // _LEAST_PIECE, _MOST_PIECES))
    starts = [k * size // count // BLOCK * BLOCK for k in range(count)]
    return list(zip(starts, [*starts[1:], size], strict=True))
