"""How unusual the columns of each vector's weight matrices are."""

from typing import Any

import numpy as np
from numba import carray  # type: ignore[attr-defined]

from bridge_flower.common import Indices, Vector
from bridge_flower.common.compiling import compiled, compiled_sum
from bridge_flower.rules.kernels import MOST_SQUARE, lanes
from bridge_flower.rules.kernels.blocks import inlined

_AT_ONCE = 1024


@compiled
def add_column_peaks(
    addresses: Indices,
    centre: Vector,
    matrices: Indices,
    scale: float,
    floor: float,
    b: int,
    peaks: Vector,
    totals: Vector,
) -> None:
    """Add to the results of `Stack.column_peaks` those of one layer."""
    count, factor = len(addresses), centre.dtype.type(scale)
    for number in range(len(matrices)):
        start, height, width, by_column = matrices[number]
        for left in range(0, width, _AT_ONCE):
            squares = np.zeros((count, min(_AT_ONCE, width - left)), centre.dtype)
            for row in range(count):
                values = carray(lanes.pointer(addresses[row]), len(centre), centre.dtype)
                if by_column:
                    for k in range(squares.shape[1]):
                        at = start + (left + k) * height
                        squares[row, k] = _square(values[at:], centre[at : at + height], factor)
                else:
                    for at in range(start + left, start + height * width, width):
                        _add_squares(values[at:], centre[at:], factor, squares[row])
            _add_peaks(squares, floor * height, b, peaks[number], totals)


@compiled_sum
def _square(values: Vector, centre: Vector, factor: Any) -> float:
    total = centre.dtype.type(0)
    for k in range(len(centre)):
        offset = (values[k] - centre[k]) * factor
        total += offset * offset
    return float(total)


@inlined
def _add_squares(values: Vector, centre: Vector, factor: Any, squares: Vector) -> None:
    for k in range(len(squares)):
        offset = (values[k] - centre[k]) * factor
        squares[k] += offset * offset


@compiled_sum
def _add_peaks(squares: Vector, floor: float, b: int, peaks: Vector, totals: Vector) -> None:
    count, width = squares.shape
    largest, carried = np.zeros((b + 1, width), squares.dtype), np.empty(width, squares.dtype)
    most = squares.dtype.type(MOST_SQUARE)
    for row in range(count):
        for k in range(width):
            carried[k] = squares[row, k] = squares[row, k] if squares[row, k] < most else most
        for rank in range(b + 1):
            held = largest[rank]
            for k in range(width):
                x, y = held[k], carried[k]
                held[k], carried[k] = (x if x > y else y), (y if x > y else x)
    factors = np.empty(width)
    for k in range(width):
        factors[k] = 1 / (largest[b, k] + floor)
    for row in range(count):
        peak = total = 0.0
        for k in range(width):
            peak += (squares[row, k] * factors[k]) ** 2
            total += squares[row, k]
        peaks[row] += peak
        totals[row] += total
