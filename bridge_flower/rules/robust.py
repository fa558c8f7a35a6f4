"""Our own rule, as it weighs one round. `defences/robust.py` adds what it remembers."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.common.layout import Layout
from bridge_flower.rules.base import Rule, Shapes
from bridge_flower.rules.stacks.stack import Layers, Stack

COLUMN_FLOOR = 0.01
"""The share of a typical column's square that is added to each one's scale, so that none is 0."""
COLUMN_SLACK = 2.0
"""A node with a rare class stands out in the inputs that the class uses, by about so much."""


@dataclass(frozen=True)
class Robust(Rule):
    """A weighted mean, which discounts long updates, joint pushes, and senders with a bad record.

    In each round it clips the models' offsets from their centre, by their length and by their
    push on inputs that the others hardly use. Then it lowers the weights along the direction of
    the greatest variance, as `CAF` does, until they have lost at most b.

    In a run, in `Screened` and in a graph strategy it also remembers each sender. It discounts
    those whose updates have long pushed the model on, or held it back, far more than the others'
    have. With trusted samples, it also discounts those whose updates raise the loss on them.
    Called by itself it has no memory, and weighs every round as if it were the first.

    Give it models as a `state_dict`, an `ArrayRecord` or a list of arrays, since a flat vector does
    not show the inputs. The rule is this project's own, and has no paper or theorem. The algorithm
    `robust` adds a running mean of each node's steps to it.

    Args:
        b: The number of Byzantine neighbours to tolerate. A node needs 2b + 1 neighbours, and a
            server needs 2b + 1 vectors.

    Examples:
        >>> import numpy as np
        >>> honest = [[1.0, 0.0], [-1.0, 0.0], [0.0, 1.0], [0.0, -1.0]]
        >>> bool(abs(Robust(b=1).aggregate(np.array([*honest, [1e6, 1e6]]))).max() < 0.2)
        True
    """

    _shapes: Shapes = field(default=(), init=False, repr=False, compare=False)

    def _least_neighbours(self, b: int) -> int:
        return 2 * b + 1

    def _shaped(self, shapes: Shapes) -> Self:
        shaped = self._with_b(self.b)
        object.__setattr__(shaped, "_shapes", shapes)
        return shaped

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        return self._aggregate(neighbours + own, b)

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        origin, layout = vectors.trimmed_mean(b), Layout.of(self._shapes)
        return vectors.mean(weigh(vectors, origin, layout, b, np.ones(len(vectors))).weights)


class Weighing(NamedTuple):
    """Each array has an entry for each vector."""

    weights: Vector
    factors: Vector
    """The part of the weights that is clipping."""
    median: float
    """Of the distances from the centre."""
    spread: float
    """The largest such median, of this round and the earlier ones."""
    from_mean: Vector
    """The distances from the weighted mean."""
    from_origin: Vector


def weigh(
    vectors: Stack, origin: Layers, layout: Layout, b: int, standing: Vector, widest: float = 0.0
) -> Weighing:
    """Weigh vectors that were trained from near an `origin`. None gets more than its `standing`."""
    from bridge_flower.rules.kernels import weights as kernels  # numba loads at first use

    squares, sizes = vectors.squared_distances(), tuple(map(len, origin))
    factors, distances, spread = kernels.clipping(squares, standing, b, widest)
    median = kernels.ranked(distances, len(vectors) // 2)
    unit = min(max(median, 1e-30), 1e30)  # in which squares neither overflow nor vanish
    floor = COLUMN_FLOOR / max(sum(sizes), 1)
    peaks, totals = vectors.column_peaks(origin, _matrices(sizes, layout), 1 / unit, floor, b)
    # A peak is a length to the fourth power.
    factors = np.minimum(factors, kernels.excesses(peaks, b, COLUMN_SLACK**4) ** -0.25)
    weights = factors * kernels.filtered(squares, distances, factors, standing, b, spread)
    if not squares[heaviest := weights.argmax()] @ weights:  # a mean of equals would be rounded
        weights = (np.arange(len(weights)) == heaviest).astype(float)
    from_mean = kernels.distances_from_mean(squares, weights)
    return Weighing(weights, factors, median, spread, from_mean, unit * np.sqrt(totals))


@lru_cache(maxsize=16)
def _matrices(sizes: tuple[int, ...], layout: Layout) -> list[Indices]:
    """Return the tables for `Stack.column_peaks`, for layers of these sizes.

    A weight has a column for each input. A bias, or what the layout does not cover, is one column.
    """
    tables, remaining = [], iter(layout.parts)
    for length in sizes:
        rows, start = [], 0
        while start < length:
            part = next(remaining, None)
            size = math.prod(part.shape) if part else length - start
            height = part.outputs if part else size
            assert start + size <= length  # or the kernel would read past the layer
            rows.append(
                (start, height, size // height, not part or part.outputs_last or height == size)
            )
            start += size
        tables.append(np.array(rows, np.intp).reshape(-1, 4))
    return tables
