"""Comparator networks: fixed lists of swaps that rank a column without a branch.

They are Batcher's bitonic sort. It has more swaps than his odd-even sort, but three of its stages
at a time stay within groups of eight wires. A group fits in registers, and stores are the cost.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Network = NDArray[np.uint32]
"""A row for each step: its kind, and then its wires in ascending order."""

GROUP = 8
SORT, MERGE, SPLIT = range(3)
"""The kinds of step. Each sorts its wires: from any order, from two sorted halves, or from a
bitonic order, which rises and then falls or is a rotation of such an order."""


def _sort(span: range, wires: int, outer: int, steps: list[list[int]]) -> list[int]:
    """Add steps that sort the `outer` least and greatest values, and return their wires.

    A value that is between those in one half is so in the whole, and takes no further part. Depth
    first, a part of the network is finished while its rows are in the cache.
    """
    if len(span) == GROUP:
        steps.append([SORT, *span])
        return [*span]
    low = _sort(span[: len(span) // 2], wires, outer, steps)
    if span[len(span) // 2] >= wires:
        return [*low, *[wires] * len(low)][: 2 * outer]
    high = _sort(span[len(span) // 2 :], wires, outer, steps)
    stride = 2 * len(low) // GROUP
    steps += ([MERGE, *low[k::stride], *high[stride - 1 - k :: stride]] for k in range(stride))
    steps += _split_parts(both := low + high)
    real = [wire for wire in both if wire < wires]
    return real[:outer] + real[-outer:] if len(real) > 2 * outer else both[: 2 * outer]


def _split_parts(span: list[int]) -> Iterator[list[int]]:
    """Sort a span whose eighths are bitonic, and are in order among themselves."""
    size = max(len(span) // GROUP, GROUP)
    for start in range(0, len(span) if len(span) > GROUP else 0, size):
        part, stride = span[start : start + size], size // GROUP
        yield from ([SPLIT, *part[k::stride]] for k in range(stride))
        yield from _split_parts(part)


def _steps(wires: int, ends: int) -> list[list[int]]:
    """Return steps that put at least so many values at each end in their places."""
    size, outer = (max(GROUP, 2 ** (count - 1).bit_length()) for count in (wires, ends))
    steps = list[list[int]]()
    _sort(range(size), wires, outer, steps)
    return [step for step in steps if step[2] < wires]


def _table(steps: list[list[int]], wires: int, spare: int) -> Network:
    table = np.array(steps, np.uint32).reshape(-1, 1 + GROUP)
    table[:, 1:][table[:, 1:] >= wires] = spare
    return table


@lru_cache(maxsize=256)
def sorting_network(wires: int) -> Network:
    """The row after the last must hold infinity. It fills the wires up to a power of two."""
    return _table(_steps(wires, wires), wires, wires)


@lru_cache(maxsize=1024)
def trimming_network(wires: int, trim: int, spare: int) -> Network:
    """Return steps that move the `trim` least and greatest values to the ends.

    Order within the middle, and within the discarded ends, is of no use. Walking back from the
    outputs, a step is left out when all its wires go straight to the same fate. The row `spare`
    must hold infinity.
    """
    fate = ["kept" if trim <= wire < wires - trim else "trimmed" for wire in range(wires)]
    needed = []
    for step in reversed(_steps(wires, trim)):
        real = [wire for wire in step[1:] if wire < wires]
        if {fate[wire] for wire in real} not in ({"kept"}, {"trimmed"}):
            needed.append(step)
            for wire in real:
                fate[wire] = "compared"
    return _table(needed[::-1], wires, spare)
