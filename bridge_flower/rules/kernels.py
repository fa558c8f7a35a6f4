"""The compiled loops behind the rules.

A kernel takes its rows as a table of addresses, so it reads each vector where it lies. `Stack`
is the only caller, and guarantees that every address holds enough values of the right type.
Rows are copied a block at a time into a scratch buffer that stays in cache. The inner loops run
along a block without branching, which lets the compiler vectorise them.
"""

import math
from typing import Any

import numpy as np
from numba import carray, njit  # type: ignore[attr-defined]
from numpy.typing import NDArray

from bridge_flower.common import Indices, Vector
from bridge_flower.rules import lanes
from bridge_flower.rules.lanes import LINE

Wires = NDArray[np.uint32]

BLOCK = 256
MAX_SIEVE_TRIM = 4
_SPAN = 4096  # values that are summed in their own precision, before float64 takes over
AHEAD = 8 * LINE  # rows outnumber the streams that the processor follows by itself

_compiled = njit(cache=True, nogil=True, error_model="numpy")
# Reordering a sum is what lets it vectorise. NaN and infinity keep their meaning.
_compiled_sum = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


@_compiled
def _scratch(rows: int, like: Vector) -> Vector:
    """Return zeros of shape (rows, BLOCK) that start on a cache line."""
    memory = np.zeros(rows * BLOCK + LINE, like.dtype)
    skip = (LINE - np.intp(memory.ctypes.data) % LINE) // like.itemsize
    return memory[skip : skip + rows * BLOCK].reshape(rows, BLOCK)


@njit(inline="always")
def _load(addresses: Indices, start: int, width: int, block: Vector) -> None:
    for row in range(len(addresses)):
        source = carray(lanes.pointer(addresses[row] + start * block.itemsize), width, block.dtype)
        for line in range(BLOCK * block.itemsize, 2 * BLOCK * block.itemsize, LINE):
            lanes.prefetch(addresses[row] + start * block.itemsize + line)
        for k in range(width):
            block[row, k] = source[k]
        for k in range(np.uintp(width), np.uintp(BLOCK)):
            block[row, k] = 0


@njit(inline="always")
def _compare(network: Wires, block: Vector) -> None:
    base, row, like = np.intp(block.ctypes.data), BLOCK * block.itemsize, lanes.splat(block[0, 0])
    for step in range(len(network)):
        low, high = base + network[step, 0] * row, base + network[step, 1] * row
        for offset in range(0, row, LINE):
            x, y = lanes.load(low + offset, like), lanes.load(high + offset, like)
            lanes.store(low + offset, lanes.lesser(x, y))
            lanes.store(high + offset, lanes.greater(x, y))


@njit(inline="always")
def _keep_nearest_median(count: int, block: Vector, median: Vector) -> None:
    """Move the `count` values nearest each sorted column's median into its first rows.

    They form a window of the column, and a window holds one row of each remainder modulo its
    length. So it is enough to keep the nearest row of each remainder. A tie keeps the lower.
    """
    rows = len(block)
    half = block.dtype.type(0.5)
    for k in range(BLOCK):
        median[k] = block[(rows - 1) // 2, k] * half + block[rows // 2, k] * half
    for row in range(count, rows):
        slot = row % count
        for k in range(BLOCK):
            x, y = block[slot, k], block[row, k]
            block[slot, k] = y if abs(y - median[k]) < abs(x - median[k]) else x


@njit(inline="always")
def _headroom(count: int) -> float:
    """Return a power of two, which scales exactly, that keeps a sum of `count` floats finite."""
    return math.ldexp(1.0, -math.ceil(math.log2(count)))


@njit(inline="always")
def _average(kept: Wires, block: Vector, work: Vector, out: Vector) -> None:
    """Average some rows. The result lies within their range, whatever the rounding."""
    base, number = np.intp(block.ctypes.data), block.dtype.type
    scale = lanes.splat(number(_headroom(len(kept))))
    divisor = lanes.multiply(scale, lanes.splat(number(len(kept))))
    for offset in range(0, BLOCK * block.itemsize, LINE):
        total = lanes.splat(number(0))
        least, most = lanes.splat(number(np.inf)), lanes.splat(number(-np.inf))
        for row in kept:
            x = lanes.load(base + row * BLOCK * block.itemsize + offset, total)
            total = lanes.add(total, lanes.multiply(x, scale))
            least, most = lanes.lesser(least, x), lanes.greater(most, x)
        mean = lanes.lesser(lanes.greater(lanes.divide(total, divisor), least), most)
        lanes.store(np.intp(work.ctypes.data) + offset, mean)
    for k in range(len(out)):
        out[k] = work[0, k]


@_compiled
def ranked_mean(
    addresses: Indices, network: Wires, kept: Wires, near_median: bool, out: Vector
) -> None:
    """Pass each coordinate through a comparator network, and average the `kept` wires."""
    block = _scratch(len(addresses), out)
    work = _scratch(1, out)
    for start in range(0, len(out), BLOCK):
        width = min(BLOCK, len(out) - start)
        _load(addresses, start, width, block)
        _compare(network, block)
        if near_median:
            _keep_nearest_median(len(kept), block, work[0])
        _average(kept, block, work, out[start : start + width])


@_compiled
def _ordered(x: Any, y: Any) -> tuple[Any, Any]:
    return lanes.lesser(x, y), lanes.greater(x, y)


@_compiled
def sieved_mean(addresses: Indices, ranked: int, trim: int, out: Vector) -> None:
    """Take a trimmed mean in registers, for a small `trim` and rows of a cache line or more.

    Each of the first `ranked` values passes through the `trim` least so far, then the `trim`
    greatest, and what falls out is kept. The other rows are always kept.
    """
    count, number = len(addresses) - 2 * trim, out.dtype.type
    scale = lanes.splat(number(_headroom(count)))
    divisor = lanes.multiply(scale, lanes.splat(number(count)))
    for start in range(0, out.nbytes, LINE):
        offset = min(start, out.nbytes - LINE)  # the last line may overlap the one before
        total = lanes.splat(number(0))
        least = low1 = low2 = low3 = low4 = lanes.splat(number(np.inf))
        most = high1 = high2 = high3 = high4 = lanes.splat(number(-np.inf))
        for row in range(len(addresses)):
            lanes.prefetch(addresses[row] + offset + AHEAD)
            x = lanes.load(addresses[row] + offset, total)
            if row < ranked and trim > 0:
                low1, x = _ordered(low1, x)
                if trim > 1:
                    low2, x = _ordered(low2, x)
                if trim > 2:
                    low3, x = _ordered(low3, x)
                if trim > 3:
                    low4, x = _ordered(low4, x)
                if row < trim:  # what fell out is the infinity that the sieve started with
                    continue
                x, high1 = _ordered(x, high1)
                if trim > 1:
                    x, high2 = _ordered(x, high2)
                if trim > 2:
                    x, high3 = _ordered(x, high3)
                if trim > 3:
                    x, high4 = _ordered(x, high4)
                if row < 2 * trim:
                    continue
            total = lanes.add(total, lanes.multiply(x, scale))
            least, most = lanes.lesser(least, x), lanes.greater(most, x)
        mean = lanes.lesser(lanes.greater(lanes.divide(total, divisor), least), most)
        lanes.store(np.intp(out.ctypes.data) + offset, mean)


@_compiled
def weighted_sum(addresses: Indices, weights: Vector, out: Vector) -> None:
    out[:] = 0
    for row in range(len(addresses)):
        source = carray(lanes.pointer(addresses[row]), len(out), out.dtype)
        weight = out.dtype.type(weights[row])
        if abs(weight) >= np.finfo(out.dtype).tiny:
            for k in range(len(out)):
                out[k] += weight * source[k]
        elif weights[row] != 0:  # the weight that clips a huge float32 row needs float64
            for k in range(len(out)):
                out[k] += weights[row] * source[k]


@_compiled
def deviation(addresses: Indices, centre: Vector, out: Vector) -> None:
    out[:] = 0
    for row in range(len(addresses)):
        source = carray(lanes.pointer(addresses[row]), len(out), out.dtype)
        for k in range(len(out)):
            difference = source[k] - centre[k]
            out[k] += difference * difference
    for k in range(len(out)):
        out[k] = np.sqrt(out[k] / out.dtype.type(len(addresses)))


@_compiled_sum
def all_finite(values: Vector) -> bool:
    zero = total = values.dtype.type(0)
    for k in range(len(values)):
        total += values[k] * zero  # NaN for NaN or infinity, zero for anything else
    return bool(total == 0)


@_compiled
def add_squared_distances(addresses: Indices, like: Vector, out: Vector) -> None:
    """Add the squared distance of each pair of rows to the lower triangle of `out`.

    Differences are taken before squaring, so vectors near consensus keep their digits and a
    huge row spoils no distance but its own.
    """
    rows = len(addresses)
    block = _scratch(rows + 3, like)
    base, size = np.intp(block.ctypes.data), BLOCK * like.itemsize
    for start in range(0, len(like), BLOCK):
        _load(addresses, start, min(BLOCK, len(like) - start), block)
        for i in range(rows):
            for j in range(0, i, 4):  # four sums at once keep the processor's pipeline full
                a = b = c = d = lanes.splat(like.dtype.type(0))
                for offset in range(0, size, LINE):
                    x, at = lanes.load(base + i * size + offset, a), base + j * size + offset
                    a = lanes.add_square(a, lanes.subtract(x, lanes.load(at, x)))
                    b = lanes.add_square(b, lanes.subtract(x, lanes.load(at + size, x)))
                    c = lanes.add_square(c, lanes.subtract(x, lanes.load(at + 2 * size, x)))
                    d = lanes.add_square(d, lanes.subtract(x, lanes.load(at + 3 * size, x)))
                sums = lanes.total(a), lanes.total(b), lanes.total(c), lanes.total(d)
                for k in range(min(4, i - j)):
                    out[i, j + k] += sums[k]


@_compiled
def out_of_range(lower: Vector, tiny: float) -> Indices:
    """Return the places below the diagonal that have underflowed or overflowed."""
    places, count = np.empty((lower.size // 2, 2), np.intp), 0
    for i in range(len(lower)):
        for j in range(i):
            if not tiny <= lower[i, j] < np.inf:
                places[count, 0], places[count, 1] = i, j
                count += 1
    return places[:count]


@_compiled_sum
def add_squared_distances_to(addresses: Indices, point: Vector, out: Vector) -> None:
    for start in range(0, len(point), _SPAN):
        part = point[start : start + _SPAN]
        for row in range(len(addresses)):
            at = lanes.pointer(addresses[row] + start * point.itemsize)
            source, total = carray(at, len(part), point.dtype), point.dtype.type(0)
            for k in range(len(part)):
                difference = source[k] - part[k]
                total += difference * difference
            out[row] += total


@_compiled_sum
def add_bearings(addresses: Indices, centre: Vector, u: Vector, v: Vector, out: Vector) -> None:
    """Add z·z, z·u and z·v for each z = row − centre, and then u·u, u·v and v·v, to `out`."""
    zero = centre.dtype.type(0)
    for start in range(0, len(centre), _SPAN):
        end = start + _SPAN
        c, p, q = centre[start:end], u[start:end], v[start:end]
        for row in range(len(addresses) + 1):
            first = second = third = zero
            if row < len(addresses):
                source = carray(lanes.pointer(addresses[row] + start * c.itemsize), len(c), c.dtype)
                for k in range(len(c)):
                    z = source[k] - c[k]
                    first, second, third = first + z * z, second + z * p[k], third + z * q[k]
            else:
                for k in range(len(c)):
                    x, y = p[k], q[k]
                    first, second, third = first + x * x, second + x * y, third + y * y
            out[row, 0] += first
            out[row, 1] += second
            out[row, 2] += third


@_compiled
def raise_to_max_differences(addresses: Indices, point: Vector, out: Vector) -> None:
    most = np.empty(BLOCK, point.dtype)  # a running maximum for each lane, so that it vectorises
    for row in range(len(addresses)):
        source = carray(lanes.pointer(addresses[row]), len(point), point.dtype)
        most[:] = 0
        for start in range(0, len(point), BLOCK):
            x, y = source[start : start + BLOCK], point[start : start + BLOCK]
            for k in range(len(x)):
                difference = abs(x[k] - y[k])
                most[k] = difference if difference > most[k] else most[k]
        out[row] = max(out[row], most.max())


@_compiled_sum
def wide_squared_distance(x: Vector, y: Vector) -> float:
    """Return one squared distance in float64, where no square of a float32 is lost."""
    total = 0.0
    for k in range(len(x)):
        difference = np.float64(x[k]) - np.float64(y[k])
        total += difference * difference
    return total


@_compiled
def krum_order(distances: Vector, candidates: int, b: int, count: int) -> Indices:
    """Pick `count` of the first `candidates` rows by Krum, taking each out before the next.

    Rows past the candidates are measured against, but never picked.
    """
    rows = len(distances)
    nearest = np.empty((candidates, rows), np.intp)
    for i in range(candidates):
        nearest[i] = np.argsort(distances[i])
    in_pool = np.ones(rows, np.bool_)
    picks = np.empty(count, np.intp)
    for turn in range(count):
        closest = max(1, candidates - turn - b - 2)
        best, best_score = -1, np.inf
        for i in range(candidates):
            if not in_pool[i]:
                continue
            score, counted = 0.0, 0
            for j in nearest[i]:
                if j != i and in_pool[j] and counted < closest:
                    score += distances[i, j]
                    counted += 1
            if best < 0 or score < best_score:
                best, best_score = i, score
        picks[turn] = best
        in_pool[best] = False
    return picks
