"""All the inner products of many rows, roughly, in 16-bit integers and with a proven error.

A processor multiplies twice as many of those at once as float32. Each block of a row is scaled to
the length `_LENGTH` and rounded, so its values fit 16 bits, and a product of two blocks fits 32.
"""

import math
from typing import Any

import numpy as np
from numba import carray  # type: ignore[attr-defined]

from bridge_flower.common import Indices, Vector
from bridge_flower.common.compiling import compiled, compiled_sum
from bridge_flower.rules.kernels import lanes
from bridge_flower.rules.kernels.blocks import inlined, scratch
from bridge_flower.rules.kernels.lanes import LINE
from bridge_flower.rules.kernels.pairs import TINY

BLOCK, _LENGTH = 512, 32_000
ROUNDING = 0.5 * math.sqrt(BLOCK) / _LENGTH
"""The most that rounding moves a block, as a share of its length."""
_PANEL = LINE // 4
"""So many rows lie interleaved, with two values of each in a line."""
SHORT, LONG = 8, 2 * _PANEL
"""A tile of products, which is summed in registers."""


@compiled
def add_products(addresses: Indices, centre: Vector, tiles: Vector, squares: Vector) -> None:
    """Add the products of the rows' offsets from a centre to the tiles on or above the diagonal.

    `tiles` is float32, of shape (n / SHORT, n / LONG, SHORT, LONG) for n at least the rows.
    `squares` gets the offsets' squared lengths, from the values as they are.
    """
    rounded, units = np.zeros(BLOCK, np.int16), np.zeros(len(tiles) * SHORT, np.float32)
    pairs: Any = rounded.view(np.int32)
    count = len(addresses)
    panels = scratch(len(units) // _PANEL, len(pairs) * _PANEL, pairs)
    for start in range(0, len(centre), BLOCK):
        middle, skip = centre[start : start + BLOCK], start * centre.itemsize
        rounded[:] = 0
        for row in range(count):
            for offset in range(skip, skip + middle.nbytes, LINE):
                lanes.prefetch(addresses[min(row + 2, count - 1)] + offset)
            values = carray(lanes.pointer(addresses[row] + skip), len(middle), centre.dtype)
            square = _round(values, middle, centre.dtype.type(1), rounded)
            if not TINY < square < np.inf:
                square = _round(values, middle, 1.0, rounded)
            squares[row], units[row] = squares[row] + square, math.sqrt(square) / _LENGTH
            for k in range(len(pairs)):
                panels[row // _PANEL, k * _PANEL + row % _PANEL] = pairs[k]
        for top in range(0, count, SHORT):
            for left in range(top - top % LONG, count, LONG):
                tile = np.intp(tiles.ctypes.data) + top // SHORT * tiles.strides[0]
                tile += left // LONG * tiles.strides[1]
                _add_tile(panels, units, top, left, (len(middle) + 1) // 2, tile)


@compiled
def bounds(
    tiles: Vector, squares: Vector, of_lengths: float, of_squares: float, slack: float
) -> tuple[Vector, Vector]:
    """Return the least and the most that each squared distance can be.

    A product may be out by `slack`, plus those shares of the product of its rows' lengths and of
    the sum of their squares.
    """
    count, lengths = len(squares), np.sqrt(squares)
    least, most = np.zeros((count, count)), np.zeros((count, count))
    for i in range(count):
        for j in range(i + 1, count):
            product: Any = np.float64(tiles[i // SHORT, j // LONG, i % SHORT, j % LONG])
            both, error = squares[i] + squares[j], of_lengths * lengths[i] * lengths[j]
            if not math.isfinite(product):  # after overflow, only the lengths are known
                product, error = 0.0, lengths[i] * lengths[j]
            error += of_squares * both + slack
            least[i, j] = least[j, i] = max(both - 2 * (product + error), 0.0)
            most[i, j] = most[j, i] = both - 2 * (product - error)
    return least, most


@compiled_sum
def _round(values: Vector, centre: Vector, one: Any, rounded: Any) -> float:
    """Return the offsets' squared length, and write them scaled and rounded, in `one`'s type."""
    number = type(one)
    square = number(0)
    for k in range(len(centre)):
        offset = number(values[k]) - number(centre[k])
        square += offset * offset
    if 0 < square < np.inf:
        scale = number(_LENGTH / math.sqrt(square))
        for k in range(len(centre)):
            rounded[k] = np.int32(np.rint((number(values[k]) - number(centre[k])) * scale))
    return float(square)


@inlined
def _add_tile(panels: Any, units: Vector, top: int, left: int, lines: int, tile: Any) -> None:
    base, size, zero = np.intp(panels.ctypes.data), panels.strides[0], lanes.splat(np.int32(0))
    few, many = base + top // _PANEL * size + top % _PANEL * 4, base + left // _PANEL * size
    for offset in range(0, 4 * SHORT * LONG, LINE):
        lanes.prefetch(tile + offset)
    a = b = c = d = zero, zero, zero, zero
    for at in range(0, lines * LINE, LINE):
        x, y = lanes.load(many + at, zero), lanes.load(many + size + at, zero)
        a, b = _add_two(a, x, y, few + at), _add_two(b, x, y, few + at + 8)
        c, d = _add_two(c, x, y, few + at + 16), _add_two(d, x, y, few + at + 24)
    own, others = np.intp(units.ctypes.data) + 4 * top, np.intp(units.ctypes.data) + 4 * left
    _store_two(a, own, others, tile)
    _store_two(b, own + 8, others, tile + 4 * LINE)
    _store_two(c, own + 16, others, tile + 8 * LINE)
    _store_two(d, own + 24, others, tile + 12 * LINE)


@compiled
def _add_two(sums: Any, x: Any, y: Any, at: int) -> tuple[Any, Any, Any, Any]:
    """Add to the sums of two rows of a tile, whose next values are at an address."""
    pairs = carray(lanes.pointer(at), 2, np.int32)
    p, q = lanes.splat(pairs[0]), lanes.splat(pairs[1])
    return (
        lanes.add_pair_products(sums[0], x, p),
        lanes.add_pair_products(sums[1], y, p),
        lanes.add_pair_products(sums[2], x, q),
        lanes.add_pair_products(sums[3], y, q),
    )


@compiled
def _store_two(sums: Any, own: Any, others: Any, at: int) -> None:
    """Add them to the tile, times the units of their rows and columns."""
    units = carray(lanes.pointer(own), 2, np.float32)
    for k in range(4):
        unit = lanes.splat(units[k // 2])
        scale = lanes.multiply(unit, lanes.load(others + k % 2 * LINE, unit))
        total = lanes.load(at + k * LINE, unit)
        lanes.store(at + k * LINE, lanes.add_product(total, lanes.as_floats(sums[k]), scale))
