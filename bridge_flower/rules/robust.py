"""Our own rule. It has no theorem: docs/robust.md says what was measured."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.common.gpu import beside, library_of, typed_as
from bridge_flower.common.layout import Layout
from bridge_flower.rules.axes import NO_AXES, Axes, principal_axes
from bridge_flower.rules.base import Rule, Shapes
from bridge_flower.rules.centred import clipping_factors, largest
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.rules.stacks.stack import Layers, Stack

FADE_RADII = 4.0
"""Beyond so many radii, a weight also falls with the cube of the distance."""
MOST_MEDIANS = 5.0
"""No vector counts for more than so many median distances. Otherwise attackers and the nodes that
resist them could widen the radius together, and the model would grow exponentially."""
DROP_RADII = 100.0
"""A vector so far out would have a weight under 10⁻⁶, and its square might overflow."""

_LEAST_LENGTH = 1e-30


@dataclass(frozen=True)
class Robust(Rule):
    """A mean that clips each array of a model to the size and the shape of the honest spread.

    Nodes with non-IID data are far apart, but only in a few directions. One radius would let an
    attacker spend that whole distance in any other. So in each array, this rule finds the
    directions in which the models differ, and how much they differ along each. It measures every
    model's offset from the centre in several ways: by its length, by its components along those
    directions, by what lies outside them, and by its columns. Each measure has its own radius,
    which is the (b + 1)-th largest value among the neighbours.

    Let s be the most radii that a model lies out in an array, by any measure. Let d be the whole
    model's distance from the centre, r the radius of those distances, and m their median. Then
    that array of the result is:

        a = min(1, 1 / s, 5m / d) min(1, 4r / d)³
        y = Σ a x / Σ a

    Give it models as a `state_dict`, an `ArrayRecord` or a list of arrays. A flat vector has no
    shapes, and is measured only by its length and its coordinates.

    The rule is this project's own, and has no paper or theorem. The algorithm `robust` adds a
    running mean of each node's steps to it.

    Args:
        b: The number of Byzantine neighbours to tolerate. A node needs 2b + 1 neighbours, and a
            server needs 2b + 1 vectors.

    Examples:
        The last neighbour is no farther out than the others, but in a direction of its own.

        >>> import numpy as np
        >>> honest = [[3.0, 0.0], [-3.0, 0.0], [3.0, 0.0], [-3.0, 0.0]]
        >>> Robust(b=1)(np.zeros(2), np.array([*honest, [0.0, 3.0]])).round(1).tolist()
        [0.0, 0.3]
    """

    _shapes: Shapes = field(default=(), init=False, repr=False, compare=False)

    def _least_neighbours(self, b: int) -> int:
        return 2 * b + 1

    def _shaped(self, shapes: Shapes) -> Self:
        shaped = self._with_b(self.b)
        object.__setattr__(shaped, "_shapes", shapes)
        return shaped

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        return clipped_mean(neighbours + own, len(neighbours), b, Layout.of(self._shapes), {})

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        return clipped_mean(vectors, len(vectors), b, Layout.of(self._shapes), {})


class Matrix(NamedTuple):
    """One array of the model, as a matrix of outputs by inputs. A bias is one row."""

    layer: int
    place: slice
    outputs: int
    inputs: int
    outputs_last: bool

    @property
    def has_axes(self) -> bool:
        return self.outputs > 1

    def transposed(self, flat: Vector) -> Vector:
        return flat.reshape(self.inputs, self.outputs).T.reshape(-1)


@lru_cache(maxsize=16)
def matrices(sizes: tuple[int, ...], layout: Layout) -> list[Matrix]:
    """Find the arrays in layers of these sizes. What the layout does not cover is one more row."""
    found, remaining = [], iter(layout.parts)
    for index, length in enumerate(sizes):
        start = 0
        while start < length:
            part = next(remaining, None)
            size = math.prod(part.shape) if part else length - start
            outputs = part.outputs if part and part.outputs < size else 1
            is_last = bool(part and part.outputs_last and outputs > 1)
            found.append(
                Matrix(index, slice(start, start + size), outputs, size // outputs, is_last)
            )
            start += size
    return found


@np.errstate(over="ignore")
def clipped_mean(pool: Stack, judges: int, b: int, layout: Layout, axes: dict[int, Axes]) -> Layers:
    """Apply `Robust` to a pool whose first `judges` vectors, of which b may lie, set the radii.

    `axes` holds those of each matrix by its number. Any that it lacks are found and added.
    """
    from bridge_flower.rules.kernels.spread import radii_out  # numba loads at first use

    centre = pool.trimmed_mean(b)
    lengths = pool.distances_to(centre)
    radius = largest(lengths[:judges], b + 1)
    if not _LEAST_LENGTH < radius < np.inf:
        return centre
    most = max(MOST_MEDIANS * largest(lengths[:judges], (judges + 1) // 2), _LEAST_LENGTH)
    if max(lengths.tolist()) > DROP_RADII * radius:
        near = np.flatnonzero(lengths <= DROP_RADII * radius)
        dropped = judges - int((near < judges).sum())
        pool, lengths, judges, b = pool.take(near), lengths[near], judges - dropped, b - dropped
    # Only this distance fades. By the others, a class that the model neglects would make outliers
    # of its nodes, and fading them would make the model neglect it more.
    fading = clipping_factors(lengths, FADE_RADII * radius) ** 3
    least_far = lengths / most

    result = [library_of(layer).empty_like(layer) for layer in centre]
    found = matrices(tuple(map(len, centre)), layout)
    last = max((number for number, matrix in enumerate(found) if matrix.has_axes), default=None)
    stored, cases = [pool.part(matrix.layer, matrix.place) for matrix in found], []
    for number, (matrix, part) in enumerate(zip(found, stored, strict=True)):
        middle = centre[matrix.layer][matrix.place]
        if matrix.outputs_last:  # the kernels read a row for each output
            middle = matrix.transposed(middle)
            part = stack_of([matrix.transposed(part[row][0])] for row in range(len(part)))
        middle = middle.reshape(matrix.outputs, matrix.inputs)
        if matrix.has_axes and number not in axes:
            axes[number] = principal_axes(_clipped_offsets(part, middle, judges, b))
        cases.append((part, middle, axes.get(number, NO_AXES)))
    # In units of the radius, squares neither overflow nor vanish.
    for number, moments in enumerate(pool.all_moments(cases, 1 / radius)):
        matrix, part = found[number], stored[number]
        far = np.maximum(radii_out(*moments, judges, b, number == last), least_far)
        result[matrix.layer][matrix.place] = part.mean(fading / far)[0]
    return result


def _clipped_offsets(part: Stack, centre: Vector, judges: int, b: int) -> Vector:
    """Return the offsets from a matrix, clipped to their radius and in units of it."""
    lengths = part.distances_to([centre.reshape(-1)])
    limits = np.maximum(lengths, max(largest(lengths[:judges], b + 1), _LEAST_LENGTH))
    offsets = typed_as(part.matrix(), centre)
    offsets -= centre.reshape(-1)
    offsets /= typed_as(beside(limits[:, None], centre), centre)
    return offsets.reshape(len(part), *centre.shape)
