"""The distances between pairs of rows, and Krum's choice among them."""

from typing import Any

import numpy as np

from bridge_flower.common import Indices, Mask, Vector
from bridge_flower.common.compiling import compiled, compiled_sum
from bridge_flower.rules.kernels import lanes
from bridge_flower.rules.kernels.blocks import BLOCK, load, scratch, upcoming
from bridge_flower.rules.kernels.lanes import LINE

LONG, SHORT = 4, 2
"""A strip sets four rows that lie together against two: each value read serves several sums."""
_TILE = 16  # so many rows of the twos stay in the nearest cache while all the fours go by

# Below this, squares of float32 differences have lost digits to underflow.
TINY = 1e-30
_EPSILON = np.finfo(np.float64).eps


@compiled
def _add_squares(sums: Any, x: Any, four: Any) -> tuple[Any, Any, Any, Any]:
    return (
        lanes.add_square(sums[0], lanes.subtract(x, four[0])),
        lanes.add_square(sums[1], lanes.subtract(x, four[1])),
        lanes.add_square(sums[2], lanes.subtract(x, four[2])),
        lanes.add_square(sums[3], lanes.subtract(x, four[3])),
    )


@compiled
def strip_distances(strips: Indices, addresses: Indices, like: Vector) -> tuple[Vector, bool]:
    """Return the squared distances of each strip, and whether every value was finite.

    A strip is the first of its four rows, and of its two. Differences are taken before squaring,
    so vectors near consensus keep their digits and a huge row spoils no distance but its own.
    """
    block = scratch(len(addresses) + LONG - 1, BLOCK, like)
    out = np.zeros((len(strips), SHORT, LONG))
    base, size, finite = np.intp(block.ctypes.data), BLOCK * like.itemsize, True
    zero = lanes.splat(like.dtype.type(0))
    for start in range(0, len(like), BLOCK):
        finite &= load(addresses, start, min(BLOCK, len(like) - start), block)
        for strip in range(len(strips)):
            long, short = base + strips[strip, 0] * size, base + strips[strip, 1] * size
            later = upcoming(addresses, start, strip, len(strips), block)
            upper = lower = zero, zero, zero, zero
            for offset in range(0, size, LINE):
                lanes.prefetch(later + offset)
                at = long + offset
                four = (
                    lanes.load(at, zero),
                    lanes.load(at + size, zero),
                    lanes.load(at + 2 * size, zero),
                    lanes.load(at + 3 * size, zero),
                )
                upper = _add_squares(upper, lanes.load(short + offset, zero), four)
                lower = _add_squares(lower, lanes.load(short + size + offset, zero), four)
            first, second = lanes.totals(*upper), lanes.totals(*lower)
            for k in range(LONG):
                out[strip, 0, k] += first[k]
                out[strip, 1, k] += second[k]
    return out, finite


@compiled_sum
def wide_squared_distance(x: Vector, y: Vector) -> float:
    """Return one squared distance in float64, where no square of a float32 is lost."""
    total = 0.0
    for k in range(len(x)):
        difference = np.float64(x[k]) - np.float64(y[k])
        total += difference * difference
    return total


@compiled
def out_of_range(strips: Indices, squares: Vector, total: int) -> Indices:
    """Return the places in `squares` of the distances that have underflowed or overflowed."""
    found = []
    for strip in range(len(strips)):
        long, short = strips[strip]
        for i in range(min(SHORT, total - short)):
            for j in range(min(LONG, short + i - long)):
                if not TINY <= squares[strip, i, j] < np.inf:
                    found.append((strip * SHORT + i) * LONG + j)
    return np.array(found, np.intp)


@compiled
def key_of(lower: Any, higher: Any, total: int) -> Any:
    """Number the strip that holds a pair of `total` rows. Strips are fastest in this order."""
    long, short = lower - lower % LONG, higher - higher % SHORT
    return (short // _TILE * total + long) * _TILE + short % _TILE


def strips_of(keys: Indices, total: int) -> Indices:
    tile, long = np.divmod(keys // _TILE, total)
    return np.column_stack([long, tile * _TILE + keys % _TILE])


@compiled
def look_up(keys: Indices, squares: Vector, total: int, rows: Indices) -> Vector:
    """Return the matrix of some of `total` rows, given the sorted keys of the strips."""
    matrix, strip = np.zeros((len(rows), len(rows))), np.intp(0)
    for i in range(len(rows)):
        for j in range(len(rows)):
            if rows[j] < rows[i]:
                key = key_of(rows[j], rows[i], total)
                if keys[strip] != key:
                    strip = np.searchsorted(keys, key)
                matrix[i, j] = matrix[j, i] = squares[strip, rows[i] % SHORT, rows[j] % LONG]
    return matrix


@compiled
def _score(i: int, terms: int, row: Vector, nearest: Indices, in_pool: Mask) -> tuple[float, int]:
    """Return the sum of the distances to the nearest in the pool, and where the last of them is."""
    score = 0.0
    for place in range(len(nearest)):
        if nearest[place] != i and in_pool[nearest[place]]:
            score, terms = score + row[nearest[place]], terms - 1
            if not terms:
                break
    return score, place


def least_score(ranked: Vector, terms: int) -> np.intp:
    """Return the first pick of `krum_order`, given each candidate's sorted distances."""
    return ranked[:, 1 : terms + 1].cumsum(axis=1)[:, -1].argmin()  # summed in the same order


@compiled
def krum_order(distances: Vector, nearest: Indices, b: int, count: int) -> Indices:
    """Pick `count` rows by Krum, taking each out before the next.

    `nearest` sorts the distances of each candidate. Rows past those are measured against, but
    never picked. A pick takes one term from each score, which is cheap but rounds badly after a
    huge one. So such a running score only rules candidates out, and the others are summed anew.
    """
    candidates, rows = nearest.shape
    in_pool, picks = np.ones(rows, np.bool_), np.empty(count, np.intp)
    scores, errors = np.zeros(candidates), np.full(candidates, np.inf)
    places, ends = np.empty_like(nearest), np.zeros(candidates, np.intp)
    for i in range(candidates):
        for place in range(rows):
            places[i, nearest[i, place]] = place
    for turn in range(count):
        terms = max(1, candidates - turn - b - 2)
        best, ceiling = -1, np.inf
        for i in range(candidates):
            if in_pool[i]:
                ceiling = min(ceiling, scores[i] + errors[i])
        for i in range(candidates):
            least = scores[i] - errors[i]
            if in_pool[i] and not (least > ceiling or (best >= 0 and least >= scores[best])):
                scores[i], ends[i] = _score(i, terms, distances[i], nearest[i], in_pool)
                errors[i] = 4 * rows * _EPSILON * scores[i]
                if best < 0 or scores[i] < scores[best]:
                    best = i
        picks[turn], in_pool[best] = best, False
        for i in range(candidates):
            if terms == 1:
                errors[i] = np.inf
            elif in_pool[i]:
                scores[i] -= distances[i, nearest[i, min(places[i, best], ends[i])]]
                ends[i] -= places[i, best] > ends[i]
                while nearest[i, ends[i]] == i or not in_pool[nearest[i, ends[i]]]:
                    ends[i] -= 1
    return picks
