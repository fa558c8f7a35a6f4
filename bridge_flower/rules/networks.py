"""Comparator networks: fixed lists of swaps that rank a column without a branch."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def _sorter(wires: int) -> Iterator[tuple[int, int]]:
    """Yield Batcher's odd-even merge sort for any number of wires."""
    run = 1
    while run < wires:
        gap = run
        while gap:
            for first in range(gap % run, wires - gap, 2 * gap):
                for low in range(first, min(first + gap, wires - gap)):
                    if low // (2 * run) == (low + gap) // (2 * run):
                        yield low, low + gap
            gap //= 2
        run *= 2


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
