"""The sums over one matrix of each vector from which `Robust` judges it."""

import numpy as np
from numba import carray  # type: ignore[attr-defined]

from bridge_flower.common import Indices, Vector
from bridge_flower.compiling import compiled, compiled_sum
from bridge_flower.rules.axes import INPUT_AXES
from bridge_flower.rules.kernels import lanes
from bridge_flower.rules.kernels.lanes import LINE

WIDTH = LINE // 4
"""So many float32 fill the lanes."""
assert WIDTH == INPUT_AXES
_ROWS = 4  # multiplied together, so that they share each load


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
    z = np.empty((min(_ROWS, height), width), np.float32)
    projected = np.empty((height if len(outputs) else 0, WIDTH), np.float32)
    for row in range(count):
        matrix = carray(lanes.pointer(addresses[row]), centre.shape, centre.dtype)
        for top in range(0, height, _ROWS):
            rows = min(_ROWS, height - top)
            for k in range(rows):
                _offset(matrix[top + k], centre[top + k], scale, z[k], columns[row])
            if len(outputs):
                _multiply(z[:rows], inputs, projected[top : top + rows])
        if len(outputs):
            within[row] = _square(projected.reshape(-1))
            _multiply(outputs, projected, on_axes[row])
    return columns, within, on_axes.reshape(count, len(outputs) * WIDTH)


@compiled
def _offset(values: Vector, centre: Vector, scale: float, z: Vector, squares: Vector) -> None:
    """Write the offsets to z, and add their squares to `squares`."""
    factor = centre.dtype.type(scale)
    for k in range(len(z)):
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
    """Write left @ right to `out`. Those two have `WIDTH` columns."""
    zero, last = lanes.splat(np.float32(0)), len(left) - 1
    source, target = np.intp(right.ctypes.data), np.intp(out.ctypes.data)
    for top in range(0, len(left), _ROWS):
        i, j, k, m = top, min(top + 1, last), min(top + 2, last), min(top + 3, last)
        p, q, r, s = left[i], left[j], left[k], left[m]
        a = b = c = d = zero
        for column in range(len(p)):
            x = lanes.load(source + column * LINE, zero)
            a = lanes.add_product(a, lanes.splat(p[column]), x)
            b = lanes.add_product(b, lanes.splat(q[column]), x)
            c = lanes.add_product(c, lanes.splat(r[column]), x)
            d = lanes.add_product(d, lanes.splat(s[column]), x)
        lanes.store(target + i * LINE, a)
        lanes.store(target + j * LINE, b)
        lanes.store(target + k * LINE, c)
        lanes.store(target + m * LINE, d)
