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


def _sort(span: range, wires: int) -> Iterator[list[int]]:
    """Depth first, a part of the network is finished while its rows are in the cache."""
    half, stride = len(span) // 2, len(span) // GROUP
    if stride == 1:
        yield [SORT, *span]
        return
    yield from _sort(span[:half], wires)
    if span[half] < wires:
        yield from _sort(span[half:], wires)
        for k in range(stride):
            yield [MERGE, *span[k:half:stride], *span[half + stride - 1 - k :: stride]]
        yield from _split_parts(span)


def _split_parts(span: range) -> Iterator[list[int]]:
    """Sort a span whose eighths are bitonic, and are in order among themselves."""
    size = max(len(span) // GROUP, GROUP)
    for start in range(0, len(span) if len(span) > GROUP else 0, size):
        part, stride = span[start : start + size], size // GROUP
        yield from ([SPLIT, *part[k::stride]] for k in range(stride))
        yield from _split_parts(part)


def _steps(wires: int) -> list[list[int]]:
    steps = _sort(range(max(GROUP, 2 ** (wires - 1).bit_length())), wires)
    return [step for step in steps if step[2] < wires]


def _table(steps: list[list[int]], wires: int, spare: int) -> Network:
    table = np.array(steps, np.uint32).reshape(-1, 1 + GROUP)
    table[:, 1:][table[:, 1:] >= wires] = spare
    return table


@lru_cache(maxsize=256)
def sorting_network(wires: int) -> Network:
    """The row after the last must hold infinity. It fills the wires up to a power of two."""
    return _table(_steps(wires), wires, wires)


@lru_cache(maxsize=1024)
def trimming_network(wires: int, trim: int, spare: int) -> Network:
    """Return steps that move the `trim` least and greatest values to the ends.

    Order within the middle, and within the discarded ends, is of no use. Walking back from the
    outputs, a step is left out when all its wires go straight to the same fate. The row `spare`
    must hold infinity.
    """
    fate = ["kept" if trim <= wire < wires - trim else "trimmed" for wire in range(wires)]
    needed = []
    for step in reversed(_steps(wires)):
        real = [wire for wire in step[1:] if wire < wires]
        if {fate[wire] for wire in real} not in ({"kept"}, {"trimmed"}):
            needed.append(step)
            for wire in real:
                fate[wire] = "compared"
    return _table(needed[::-1], wires, spare)
