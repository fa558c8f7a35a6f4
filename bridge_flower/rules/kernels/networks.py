"""Comparator networks: fixed lists of swaps that rank a column without a branch."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def _sorter(wires: int) -> Iterator[tuple[int, int]]:
    """Yield Batcher's odd-even merge sort, of about n log² n / 4 swaps, for any number of wires.

    Depth first, a part of it is finished while its rows are in the cache.
    """

    def sort(span: range) -> Iterator[tuple[int, int]]:
        if len(span) > 1 and span[1] < wires:
            yield from sort(span[: len(span) // 2])
            yield from sort(span[len(span) // 2 :])
            yield from merge(span)

    def merge(span: range) -> Iterator[tuple[int, int]]:
        if len(span) == 2:
            yield span[0], span[1]
        else:
            yield from merge(span[::2])
            yield from merge(span[1::2])
            yield from zip(span[1:-1:2], span[2::2], strict=True)

    return (swap for swap in sort(range(2 ** (wires - 1).bit_length())) if swap[1] < wires)


def _table(swaps: list[tuple[int, int]]) -> NDArray[np.uint32]:
    return np.array(swaps, np.uint32).reshape(-1, 2)


@lru_cache(maxsize=256)
def sorting_network(wires: int) -> NDArray[np.uint32]:
    return _table(list(_sorter(wires)))


@lru_cache(maxsize=1024)
def trimming_network(wires: int, trim: int) -> NDArray[np.uint32]:
    """Return swaps that move the `trim` least and greatest values to the ends.

    Order within the middle, and within the discarded ends, is of no use. Walking back from the
    outputs, a swap is left out when both of its wires go straight to the same fate.
    """
    fate = ["kept" if trim <= wire < wires - trim else "trimmed" for wire in range(wires)]
    needed = []
    for low, high in reversed(list(_sorter(wires))):
        if fate[low] != fate[high] or fate[low] == "compared":
            needed.append((low, high))
            fate[low] = fate[high] = "compared"
    return _table(needed[::-1])
