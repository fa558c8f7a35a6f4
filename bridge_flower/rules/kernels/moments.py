"""The sums over one matrix of each vector from which `Robust` judges it."""

from typing import Any

import numpy as np
from numba import carray  # type: ignore[attr-defined]

from bridge_flower.common import Indices, Vector
from bridge_flower.common.compiling import compiled, compiled_sum
from bridge_flower.rules.axes import INPUT_AXES
from bridge_flower.rules.kernels import lanes
from bridge_flower.rules.kernels.blocks import inlined, scratch
from bridge_flower.rules.kernels.lanes import LINE

WIDTH = LINE // 4
"""So many float32 fill the lanes."""
assert WIDTH == INPUT_AXES
_ROWS = 6  # multiplied together, so that they share each load and need not wait for each other


@compiled
def moments(
    addresses: Indices, centre: Vector, scale: float, inputs: Vector, outputs: Vector
) -> tuple[Vector, Vector, Vector]:
    """Return the fields of `Moments`, for Z = scale (matrix − centre), in float32.

    `inputs` has `WIDTH` columns and a row for each of the matrix's columns, and `outputs` has a
    column for each of its rows. With no rows in `outputs`, nothing is projected.
    """
    count, (height, width) = len(addresses), centre.shape
    columns = np.zeros((count, width), np.float32)
    within, on_axes = np.zeros(count), np.zeros((count, len(outputs), WIDTH), np.float32)
    z = scratch(min(_ROWS, count * height), -(-width // WIDTH) * WIDTH, columns)
    projected = scratch(count * height if len(outputs) else 0, WIDTH, columns)
    aligned, factor = scratch(len(inputs), WIDTH, columns), centre.dtype.type(scale)
    for k in range(len(inputs)):
        line = lanes.load(np.intp(inputs.ctypes.data) + k * LINE, lanes.splat(np.float32(0)))
        lanes.store(np.intp(aligned.ctypes.data) + k * LINE, line)
    done = held = 0
    for row in range(count):
        for top in range(height):
            values = addresses[row] + top * centre.strides[0]
            _offset(values, centre[top], factor, z[held], columns[row])
            held += 1
            if held == _ROWS or done + held == count * height:
                if len(outputs):
                    _multiply(z[:held], aligned, projected[done:])
                done, held = done + held, 0
    for row in range(count if len(outputs) else 0):
        own = projected[row * height : (row + 1) * height]
        within[row] = _square(own.reshape(-1))
        _multiply(outputs, own, on_axes[row])
    return columns, within, on_axes.reshape(count, len(outputs) * WIDTH)


@inlined
def _offset(address: int, centre: Vector, factor: Any, z: Vector, squares: Vector) -> None:
    """Write the offsets of the values at an address to z, and add their squares to `squares`."""
    values = carray(lanes.pointer(address), len(centre), centre.dtype)
    for k in range(len(centre)):
        z[k] = offset = np.float32((values[k] - centre[k]) * factor)
        squares[k] += offset * offset


@compiled_sum
def _square(values: Vector) -> float:
    total = np.float32(0)
    for k in range(len(values)):
        total += values[k] * values[k]
    return float(total)


@compiled
def _multiply(left: Vector, right: Vector, out: Vector) -> None:
    """Write left @ right to `out`. Those two have `WIDTH` columns. `left` may have spare ones."""
    zero, last = lanes.splat(np.float32(0)), len(left) - 1
    source, target = np.intp(right.ctypes.data), np.intp(out.ctypes.data)
    for top in range(0, len(left), _ROWS):
        upper = top, min(top + 1, last), min(top + 2, last)
        lower = min(top + 3, last), min(top + 4, last), min(top + 5, last)
        above = below = zero, zero, zero
        for column in range(len(right)):
            x = lanes.load(source + column * LINE, zero)
            above = _add_three(above, left, upper, column, x)
            below = _add_three(below, left, lower, column, x)
        for k in range(3):
            lanes.store(target + upper[k] * LINE, above[k])
            lanes.store(target + lower[k] * LINE, below[k])


@compiled
def _add_three(sums: Any, left: Vector, rows: Any, column: int, x: Any) -> tuple[Any, Any, Any]:
    return (
        lanes.add_product(sums[0], lanes.splat(left[rows[0], column]), x),
        lanes.add_product(sums[1], lanes.splat(left[rows[1], column]), x),
        lanes.add_product(sums[2], lanes.splat(left[rows[2], column]), x),
    )
