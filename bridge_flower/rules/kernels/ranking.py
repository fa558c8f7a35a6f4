"""Means of each coordinate's middle values, many in one call.

A job is where its rows start in `table`, where the ranked ones end, where all end, and the address
of its result. A call does as many coordinates as `like` has, from `first` on, and says whether all
that it read was finite.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import carray  # type: ignore[attr-defined]
from numpy.typing import NDArray

from bridge_flower.common import Indices, Vector
from bridge_flower.common.compiling import compiled
from bridge_flower.rules.kernels import lanes
from bridge_flower.rules.kernels.blocks import inlined, load, scratch, upcoming
from bridge_flower.rules.kernels.lanes import LINE
from bridge_flower.rules.kernels.networks import SORT, SPLIT, Network

Wires = NDArray[np.uint32]

MAX_SIEVE_TRIM = 4
_LINES = 5
"""Of each row at a time. With an odd number, rows do not all fall on the same sets of the cache."""
_LEAST, _GREATEST = 0, 1
_AHEAD = 8 * LINE  # rows outnumber the streams that the processor follows by itself


@compiled
def _swap(x: Any, y: Any) -> tuple[Any, Any]:
    return lanes.lesser(x, y), lanes.greater(x, y)


@compiled
def _split_four(p: Any, q: Any, r: Any, s: Any) -> tuple[Any, Any, Any, Any]:
    (p, r), (q, s) = _swap(p, r), _swap(q, s)
    return _swap(p, q) + _swap(r, s)


@compiled
def _sort_four(p: Any, q: Any, r: Any, s: Any) -> tuple[Any, Any, Any, Any]:
    (p, q), (r, s) = _swap(p, q), _swap(r, s)
    (p, r), (q, s) = _swap(p, r), _swap(q, s)
    q, r = _swap(q, r)
    return p, q, r, s


@inlined
def _load_four(at: int, rows: Any, like: Any) -> tuple[Any, Any, Any, Any]:
    return (
        lanes.load(at + rows[0], like),
        lanes.load(at + rows[1], like),
        lanes.load(at + rows[2], like),
        lanes.load(at + rows[3], like),
    )


@inlined
def _store_four(at: int, rows: Any, values: Any) -> None:
    lanes.store(at + rows[0], values[0])
    lanes.store(at + rows[1], values[1])
    lanes.store(at + rows[2], values[2])
    lanes.store(at + rows[3], values[3])


@inlined
def _compare(network: Network, block: Vector, addresses: Indices, start: int) -> None:
    base, size, like = np.intp(block.ctypes.data), block.strides[0], lanes.splat(block[0, 0])
    for number in range(len(network)):
        step, ahead = (
            network[number],
            upcoming(addresses, start, number, len(network), block) - base,
        )
        low = step[1] * size, step[2] * size, step[3] * size, step[4] * size
        high = step[5] * size, step[6] * size, step[7] * size, step[8] * size
        kind = step[0]
        for at in range(base, base + size, LINE):
            lanes.prefetch(at + ahead)
            (a, b, c, d), (e, f, g, h) = _load_four(at, low, like), _load_four(at, high, like)
            if kind == SORT:
                (a, b, c, d), (e, f, g, h) = _sort_four(a, b, c, d), _sort_four(e, f, g, h)
            if kind == SPLIT:
                (a, e), (b, f), (c, g), (d, h) = _swap(a, e), _swap(b, f), _swap(c, g), _swap(d, h)
            else:
                (a, h), (b, g), (c, f), (d, e) = _swap(a, h), _swap(b, g), _swap(c, f), _swap(d, e)
            _store_four(at, low, _split_four(a, b, c, d))
            _store_four(at, high, _split_four(e, f, g, h))


@inlined
def _keep_nearest_median(count: int, block: Vector, median: Vector) -> None:
    """Move the `count` values nearest each sorted column's median into its first rows.

    They form a window of the column, and a window holds one row of each remainder modulo its
    length. So it is enough to keep the nearest row of each remainder. A tie keeps the lower.
    """
    rows, width = block.shape
    half = block.dtype.type(0.5)
    for k in range(width):
        median[k] = block[(rows - 1) // 2, k] * half + block[rows // 2, k] * half
    for row in range(count, rows):
        slot = row % count
        for k in range(width):
            x, y = block[slot, k], block[row, k]
            block[slot, k] = y if abs(y - median[k]) < abs(x - median[k]) else x


@inlined
def _headroom(count: int) -> float:
    """Return a power of two, which scales exactly, that keeps a sum of `count` floats finite."""
    return math.ldexp(1.0, -math.ceil(math.log2(count)))


@inlined
def _average(kept: Wires, block: Vector, work: Vector, out: Vector) -> None:
    """Average some rows. The result lies within their range, whatever the rounding."""
    base, number = np.intp(block.ctypes.data), block.dtype.type
    scale = lanes.splat(number(_headroom(len(kept))))
    divisor = lanes.multiply(scale, lanes.splat(number(len(kept))))
    for offset in range(0, block.strides[0], LINE):
        total = lanes.splat(number(0))
        least, most = lanes.splat(number(np.inf)), lanes.splat(number(-np.inf))
        for row in kept:
            x = lanes.load(base + row * block.strides[0] + offset, total)
            total = lanes.add(total, lanes.multiply(x, scale))
            least, most = lanes.lesser(least, x), lanes.greater(most, x)
        mean = lanes.lesser(lanes.greater(lanes.divide(total, divisor), least), most)
        lanes.store(np.intp(work.ctypes.data) + offset, mean)
    for k in range(len(out)):
        out[k] = work[0, k]


@compiled
def ranked_means(
    network: Network,
    kept: Wires,
    near_median: bool,
    table: Indices,
    jobs: Indices,
    first: int,
    like: Vector,
) -> bool:
    """Pass each coordinate through a comparator network, and average the `kept` wires."""
    rows, finite = jobs[0, 2] - jobs[0, 0], True
    most = _LINES * LINE // like.itemsize
    block, work = scratch(rows + 1, most, like), scratch(1, most, like)
    block[rows] = np.inf
    for job in jobs:
        addresses = table[job[0] : job[2]]
        out = carray(lanes.pointer(job[3]), first + len(like), like.dtype)
        for start in range(first, len(out), most):
            width = min(most, len(out) - start)
            finite &= load(addresses, start, width, block)
            _compare(network, block, addresses, start)
            if near_median:
                _keep_nearest_median(len(kept), block[:rows], work[0])
            _average(kept, block, work, out[start : start + width])
    return finite


@compiled
def _offer(side: int, held: Any, x: Any) -> tuple[Any, Any]:
    """Return the one of two values that is more to that side, and then the other."""
    if side == _LEAST:
        return lanes.lesser(held, x), lanes.greater(held, x)
    return lanes.greater(x, held), lanes.lesser(x, held)


@compiled
def _past(side: int, trim: int, extremes: Any, x: Any) -> tuple[Any, Any]:
    """Pass a value through the `trim` extremes so far. Return them, and the one that falls out."""
    first, second, third, fourth = extremes
    if trim > 0:
        first, x = _offer(side, first, x)
    if trim > 1:
        second, x = _offer(side, second, x)
    if trim > 2:
        third, x = _offer(side, third, x)
    if trim > 3:
        fourth, x = _offer(side, fourth, x)
    return (first, second, third, fourth), x


@compiled
def _read(address: int, checks: bool, probe: Any, zero: Any) -> tuple[Any, Any]:
    """Return a line, and a probe that stays zero until it `checks` a NaN or an infinity."""
    lanes.prefetch(address + _AHEAD)
    x = lanes.load(address, zero)
    return x, lanes.add_product(probe, x, zero) if checks else probe


@compiled
def _keep(kept: Any, x: Any, scale: Any) -> tuple[Any, Any, Any]:
    total, least, most = kept
    return lanes.add_product(total, x, scale), lanes.lesser(least, x), lanes.greater(most, x)


@cache
def sieve(trim: int, checks: bool) -> Callable[[Indices, Indices, int, Vector], bool]:
    """Return a trimmed mean in registers, for a small `trim` and rows of a cache line or more.

    Each ranked value passes through the `trim` least so far, then the `trim`
    greatest, and what falls out is kept. The other rows are always kept. Unless it `checks`, it
    takes the values to be finite.
    """

    def sieved_means(table: Indices, jobs: Indices, first: int, like: Vector) -> bool:
        number, begin = like.dtype.type, first * like.itemsize
        top, bottom = lanes.splat(number(np.inf)), lanes.splat(number(-np.inf))
        probe = zero = lanes.splat(number(0))
        for job in jobs:
            ranked, exempt, out = table[job[0] : job[1]], table[job[1] : job[2]], job[3]
            count = len(ranked) + len(exempt) - 2 * trim
            scale = lanes.splat(number(_headroom(count)))
            divisor = lanes.multiply(scale, lanes.splat(number(count)))
            for line in range(0, like.nbytes, LINE):
                offset = begin + min(line, like.nbytes - LINE)  # the last may overlap another
                low, high = (top, top, top, top), (bottom, bottom, bottom, bottom)
                kept = zero, top, bottom
                for row in range(2 * trim):  # what falls out is an infinity that it began with
                    x, probe = _read(ranked[row] + offset, checks, probe, zero)
                    low, x = _past(_LEAST, trim, low, x)
                    if row >= trim:
                        high, x = _past(_GREATEST, trim, high, x)
                for row in range(2 * trim, len(ranked)):
                    x, probe = _read(ranked[row] + offset, checks, probe, zero)
                    low, x = _past(_LEAST, trim, low, x)
                    high, x = _past(_GREATEST, trim, high, x)
                    kept = _keep(kept, x, scale)
                for row in range(len(exempt)):
                    x, probe = _read(exempt[row] + offset, checks, probe, zero)
                    kept = _keep(kept, x, scale)
                total, least, most = kept
                mean = lanes.divide(total, divisor)
                lanes.store(out + offset, lanes.lesser(lanes.greater(mean, least), most))
        return bool(lanes.total(probe) == 0)

    # The name decides the cache file, and processes that write one file at once can mix it up.
    sieved_means.__qualname__ = f"sieved_means_{trim}_{checks}"
    return compiled(sieved_means)
