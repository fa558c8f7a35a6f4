"""A kernel that reads a value many times first copies a block of each row into the cache."""

import numpy as np
from numba import carray, njit  # type: ignore[attr-defined]

from bridge_flower.common import Indices, Vector
from bridge_flower.compiling import compiled
from bridge_flower.rules.kernels import lanes
from bridge_flower.rules.kernels.lanes import LINE

BLOCK = 256

inlined = njit(inline="always")


@compiled
def scratch(rows: int, like: Vector) -> Vector:
    """Return zeros of shape (rows, BLOCK) that start on a cache line."""
    memory = np.zeros(rows * BLOCK + LINE, like.dtype)
    skip = (LINE - np.intp(memory.ctypes.data) % LINE) // like.itemsize
    return memory[skip : skip + rows * BLOCK].reshape(rows, BLOCK)


@inlined
def load(addresses: Indices, start: int, width: int, block: Vector) -> bool:
    """Copy `width` values of each row, padded with zeros, and say whether all are finite."""
    base, size = np.intp(block.ctypes.data), BLOCK * block.itemsize
    probe = zero = lanes.splat(block.dtype.type(0))
    for row in range(len(addresses)):
        source = addresses[row] + start * block.itemsize
        if width < BLOCK:
            values = carray(lanes.pointer(source), width, block.dtype)
            for k in range(BLOCK):
                block[row, k] = values[k] if k < width else 0
            source = base + row * size
        for offset in range(0, size, LINE):
            x = lanes.load(source + offset, zero)
            lanes.store(base + row * size + offset, x)
            probe = lanes.add_product(probe, x, zero)  # NaN for NaN or infinity
    return bool(lanes.total(probe) == 0)


@inlined
def upcoming(addresses: Indices, start: int, step: int, steps: int, block: Vector) -> int:
    """Return where one row's next block is. Fetching one in each step hides the wait for them."""
    return int(addresses[int(step * (len(addresses) / steps))] + (start + BLOCK) * block.itemsize)
