"""How far each vector lies outside the spread of the others, in one matrix of the model.

Every scale and radius here is a (b + 1)-th largest value, which b attackers cannot raise above the
honest ones. Compiled, since on so few numbers NumPy's calls would be the cost. It is all plain
loops, which compile several times as fast as array expressions.
"""

import math

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.common.compiling import compiled, compiled_sum
from bridge_flower.rules.axes import INPUT_AXES

AXIS_FLOOR, COLUMN_FLOOR = 1e-3, 1e-2
"""The share of a typical component's square that is added to each scale, so that none is zero."""
LEAST_REMAINDER = 1e-4
"""A smaller share of a squared length, outside the axes, may be rounding."""
COLUMN_SLACK = 2.0
"""A node with a rare class stands out in the inputs that the class uses, by about so much."""

_TINY = 1e-60


@compiled
def radii_out(
    columns: Vector, within: Vector, on_axes: Vector, judges: int, b: int, last: bool
) -> Vector:
    """Return each vector's greatest distance by any measure, in units of that measure's radius.

    The arrays are those of `Moments`. The first `judges` vectors set the scales and the radii.
    `last` says that this is the model's last matrix. No result is below 1.
    """
    far, squares = np.ones(len(columns)), _row_sums(columns)
    _raise_to(far, squares, 1.0, judges, b)
    _raise_to(far, _peaks(columns, columns, COLUMN_FLOOR, judges, b), COLUMN_SLACK, judges, b)
    if not on_axes.size:
        return far
    on_both = _row_sums(_squares(on_axes, np.zeros(on_axes.shape[1])))
    off_inputs, off_outputs = np.empty(len(far)), np.empty(len(far))
    for row in range(len(far)):
        least = LEAST_REMAINDER * squares[row]
        off_inputs[row] = max(squares[row] - within[row], least)
        off_outputs[row] = max(within[row] - on_both[row], least)
    _raise_to(far, off_inputs, 1.0, judges, b)
    _raise_to(far, off_outputs, 1.0, judges, b)
    # Attackers draw the centre their way, so that every honest offset seems to point away.
    entries = _squares(on_axes, _trimmed_means(on_axes, b))
    # The last matrix has an output for each class. With a scale of its own, the output of a rare
    # class would make outliers of the few nodes that hold it.
    scaled_by = _mean_over_outputs(entries) if last else entries
    _raise_to(far, _peaks(entries, scaled_by, AXIS_FLOOR, judges, b), 1.0, judges, b)
    return far


@compiled
def _raise_to(far: Vector, squares: Vector, slack: float, judges: int, b: int) -> None:
    """Raise `far` to one measure's distances, given as squares, in units of `slack` radii."""
    radius = slack * math.sqrt(_square_radius(squares, judges, b)) + _TINY
    for row in range(len(far)):
        far[row] = max(far[row], math.sqrt(squares[row]) / radius)


@compiled
def _square_radius(squares: Vector, judges: int, b: int) -> float:
    return float(_largest(squares.reshape(len(squares), 1), 1, judges, b + 1)[b, 0])


@compiled_sum
def _peaks(squares: Vector, scaled_by: Vector, floor: float, judges: int, b: int) -> Vector:
    """Return the squared 4-norm of each row's components, each in units of its own scale.

    The 2-norm would let an attacker put into one component what an honest node spreads over all.
    """
    count, width = squares.shape
    least = floor * _square_radius(_row_sums(squares), judges, b) / width + _TINY
    scales, factors = _largest(scaled_by, 1, judges, b + 1)[b], np.empty(width)
    for k in range(width):
        factors[k] = 1 / (scales[k] + least)
    norms = np.empty(count)
    for row in range(count):
        total = 0.0
        for k in range(width):
            ratio = squares[row, k] * factors[k]
            total += ratio * ratio
        norms[row] = math.sqrt(total)
    return norms


@compiled
def _mean_over_outputs(entries: Vector) -> Vector:
    """Replace each entry by the mean of those on the same input axis."""
    means, (count, width) = np.empty_like(entries), entries.shape
    for row in range(count):
        for axis in range(INPUT_AXES):
            total = 0.0
            for k in range(axis, width, INPUT_AXES):
                total += entries[row, k]
            for k in range(axis, width, INPUT_AXES):
                means[row, k] = total * INPUT_AXES / width
    return means


@compiled
def _squares(values: Vector, centre: Vector) -> Vector:
    squares = np.empty_like(values)
    for row in range(len(values)):
        for k in range(len(centre)):
            offset = values[row, k] - centre[k]
            squares[row, k] = offset * offset
    return squares


@compiled
def _trimmed_means(values: Vector, b: int) -> Vector:
    (count, width), means = values.shape, np.zeros(values.shape[1])
    highest, lowest = _largest(values, 1, count, b), _largest(values, -1, count, b)
    share = 1 / (count - 2 * b)
    for row in range(count):
        for k in range(width):
            means[k] += share * values[row, k]
    for rank in range(b):
        for k in range(width):
            means[k] -= share * highest[rank, k] - share * lowest[rank, k]
    return means


@compiled
def _largest(values: Vector, sign: int, rows: int, count: int) -> Vector:
    """Return each column's `count` largest of sign × value in the first rows, largest first."""
    width, factor = values.shape[1], values.dtype.type(sign)
    largest, carried = np.full((count, width), -np.inf, values.dtype), np.empty(width, values.dtype)
    for row in range(rows):
        for k in range(width):
            carried[k] = factor * values[row, k]
        for rank in range(count):
            held = largest[rank]
            for k in range(width):
                x, y = held[k], carried[k]
                held[k], carried[k] = (x if x > y else y), (y if x > y else x)
    return largest


@compiled_sum
def _row_sums(values: Vector) -> Vector:
    sums = np.empty(len(values))
    for row in range(len(values)):
        total = 0.0
        for k in range(values.shape[1]):
            total += values[row, k]
        sums[row] = total
    return sums
