"""A kernel that reads a value many times first copies a block of each row into the cache."""

import numpy as np
from numba import carray, njit  # type: ignore[attr-defined]

from bridge_flower.common import Indices, Vector
from bridge_flower.common.compiling import compiled
from bridge_flower.rules.kernels import lanes
from bridge_flower.rules.kernels.lanes import LINE

BLOCK = 256

inlined = njit(inline="always")


@compiled
def scratch(rows: int, width: int, like: Vector) -> Vector:
    """Return a matrix of zeros that starts on a cache line."""
    memory = np.zeros(rows * width + LINE, like.dtype)
    skip = (LINE - np.intp(memory.ctypes.data) % LINE) // like.itemsize
    return memory[skip : skip + rows * width].reshape(rows, width)


@inlined
def load(addresses: Indices, start: int, width: int, block: Vector) -> bool:
    """Copy `width` values of each row, padded with zeros, and say whether all are finite."""
    base, size = np.intp(block.ctypes.data), block.strides[0]
    probe = zero = lanes.splat(block.dtype.type(0))
    for row in range(len(addresses)):
        source = addresses[row] + start * block.itemsize
        if width < block.shape[1]:
            values = carray(lanes.pointer(source), width, block.dtype)
            for k in range(block.shape[1]):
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
    row = int(step * (len(addresses) / steps))
    return int(addresses[row] + start * block.itemsize + block.strides[0])
