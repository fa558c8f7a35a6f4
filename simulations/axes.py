"""The directions along which the nodes' copies of one weight matrix differ most.

A gradient of such a matrix is a sum of products of the layer's inputs with the errors at its
outputs. So honest nodes differ in few directions on either side, and their differences show which.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.common.gpu import beside, download
from bridge_flower.common.threads import one_thread

INPUT_AXES, OUTPUT_AXES = 16, 32
ITERATIONS = 2


class Axes(NamedTuple):
    """Orthonormal directions, as NumPy's float32."""

    inputs: Vector
    """Of shape (inputs, `INPUT_AXES`). A narrower matrix leaves some columns zero."""
    outputs: Vector
    """Of shape (at most `OUTPUT_AXES`, outputs)."""


NO_AXES = Axes(np.zeros((0, INPUT_AXES), np.float32), np.zeros((0, 0), np.float32))


def axes_shapes(outputs: int, inputs: int) -> list[tuple[int, int]]:
    """Return the shapes of the `Axes` of a matrix."""
    return [(inputs, INPUT_AXES), (min(outputs, OUTPUT_AXES), outputs)]


@one_thread()
def principal_axes(offsets: Vector) -> Axes:
    """Find the axes of some offsets, of shape (vectors, outputs, inputs)."""
    count, height, width = offsets.shape
    inputs, projected = _leading(offsets.reshape(count * height, width), INPUT_AXES)
    by_output = projected.reshape(count, height, -1).swapaxes(1, 2).reshape(-1, height)
    outputs, _ = _leading(by_output, OUTPUT_AXES)
    padded = np.zeros((width, INPUT_AXES), np.float32)
    padded[:, : inputs.shape[1]] = inputs
    return Axes(padded, np.ascontiguousarray(outputs.T, np.float32))


def _leading(rows: Vector, count: int) -> tuple[Vector, Vector]:
    """Return the leading right singular vectors as columns, and the rows' components on them.

    A GPU takes the products, and NumPy factors the small results, which it does much faster.
    """
    if rows.shape[1] <= 2 * count:
        axes = np.linalg.eigh(download(rows.T @ rows))[1][:, -count:]
        return axes, rows @ beside(axes, rows)
    # Subspace iteration, whose cost is linear in the size of the matrix.
    basis = np.asarray(_random_basis(rows.shape[1], count), f"f{rows.itemsize}")
    for _ in range(ITERATIONS):
        basis = np.linalg.qr(download((rows @ beside(basis, rows)).T @ rows).T)[0]
    projected = rows @ beside(basis, rows)
    rotation = np.linalg.eigh(download(projected.T @ projected))[1]
    return basis @ rotation, projected @ beside(rotation, rows)


@lru_cache(maxsize=32)
def _random_basis(size: int, count: int) -> Vector:
    return np.random.default_rng(0).standard_normal((size, count), np.float32)
