"""Kernels that read each value once, and sum."""

import numpy as np
from numba import carray  # type: ignore[attr-defined]

from bridge_flower.common import Indices, Vector
from bridge_flower.common.compiling import compiled, compiled_sum
from bridge_flower.rules.kernels import lanes
from bridge_flower.rules.kernels.blocks import BLOCK

_SPAN = 4096  # values that are summed in their own precision, before float64 takes over


@compiled
def weighted_sum(weights: Vector, addresses: Indices, out: Vector) -> None:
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


@compiled
def deviation(addresses: Indices, centre: Vector, out: Vector) -> None:
    out[:] = 0
    for row in range(len(addresses)):
        source = carray(lanes.pointer(addresses[row]), len(out), out.dtype)
        for k in range(len(out)):
            difference = source[k] - centre[k]
            out[k] += difference * difference
    for k in range(len(out)):
        out[k] = np.sqrt(out[k] / out.dtype.type(len(addresses)))


@compiled_sum
def all_finite(values: Vector) -> bool:
    zero = total = values.dtype.type(0)
    for k in range(len(values)):
        total += values[k] * zero  # NaN for NaN or infinity, zero for anything else
    return bool(total == 0)


@compiled_sum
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


@compiled_sum
def add_inner_products(
    addresses: Indices, centre: Vector, u: Vector, v: Vector, out: Vector
) -> None:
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


@compiled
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
