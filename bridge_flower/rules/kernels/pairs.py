"""The distances between pairs of rows, and Krum's choice among them."""

from typing import Any

import numpy as np

from bridge_flower.common import Indices, Mask, Vector
from bridge_flower.rules.kernels import lanes
from bridge_flower.rules.kernels.blocks import (
    BLOCK,
    compiled,
    compiled_sum,
    load,
    scratch,
    upcoming,
)
from bridge_flower.rules.kernels.lanes import LINE

STRIP = 4
"""A strip sets one row against so many that lie together: four sums keep the pipeline full."""
_TILE = 16  # so many single rows stay in the nearest cache while all the fours go by

# Below this, squares of float32 differences have lost digits to underflow.
TINY = 1e-30
_EPSILON = np.finfo(np.float64).eps


@compiled
def strip_distances(strips: Indices, addresses: Indices, like: Vector) -> tuple[Vector, bool]:
    """Return the squared distances of each strip, and whether every value was finite.

    A strip is the first of its four rows, and its one. Differences are taken before squaring, so
    vectors near consensus keep their digits and a huge row spoils no distance but its own.
    """
    block, out = scratch(len(addresses) + STRIP - 1, like), np.zeros((len(strips), STRIP))
    base, size, finite = np.intp(block.ctypes.data), BLOCK * like.itemsize, True
    for start in range(0, len(like), BLOCK):
        finite &= load(addresses, start, min(BLOCK, len(like) - start), block)
        for strip in range(len(strips)):
            four, one = base + strips[strip, 0] * size, base + strips[strip, 1] * size
            later = upcoming(addresses, start, strip, len(strips), block)
            a = b = c = d = lanes.splat(like.dtype.type(0))
            for offset in range(0, size, LINE):
                lanes.prefetch(later + offset)
                x, at = lanes.load(one + offset, a), four + offset
                a = lanes.add_square(a, lanes.subtract(x, lanes.load(at, x)))
                b = lanes.add_square(b, lanes.subtract(x, lanes.load(at + size, x)))
                c = lanes.add_square(c, lanes.subtract(x, lanes.load(at + 2 * size, x)))
                d = lanes.add_square(d, lanes.subtract(x, lanes.load(at + 3 * size, x)))
            sums = lanes.totals(a, b, c, d)
            for k in range(STRIP):
                out[strip, k] += sums[k]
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
def out_of_range(strips: Indices, squares: Vector) -> Indices:
    """Return the strip and the place of each distance that has underflowed or overflowed."""
    found, count = np.empty((squares.size, 2), np.intp), 0
    for strip in range(len(strips)):
        for k in range(min(STRIP, strips[strip, 1] - strips[strip, 0])):
            if not TINY <= squares[strip, k] < np.inf:
                found[count, 0], found[count, 1] = strip, k
                count += 1
    return found[:count]


@compiled
def key_of(first: Any, one: Any, total: int) -> Any:
    """Number a strip of `total` rows, or many. Strips are fastest in the order of their keys."""
    return (one // _TILE * total + first) * _TILE + one % _TILE


def strips_of(keys: Indices, total: int) -> Indices:
    tile, first = np.divmod(keys // _TILE, total)
    return np.column_stack([first, tile * _TILE + keys % _TILE])


@compiled
def look_up(keys: Indices, squares: Vector, total: int, rows: Indices) -> Vector:
    """Return the matrix of some of `total` rows, given the sorted keys of the strips."""
    matrix = np.zeros((len(rows), len(rows)))
    for i in range(len(rows)):
        for j in range(len(rows)):
            if rows[j] < rows[i]:
                k = rows[j] % STRIP
                strip = np.searchsorted(keys, key_of(rows[j] - k, rows[i], total))
                matrix[i, j] = matrix[j, i] = squares[strip, k]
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
