"""Steps that draw the honest vectors together before a rule sees them. They chain."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from bridge_flower.common import Indices
from bridge_flower.common.gpu import zeros_like
from bridge_flower.common.options import option
from bridge_flower.rules.base import Rule, Shapes
from bridge_flower.rules.centred import clipping_factors, largest, moved
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.rules.stacks.stack import Layers, Stack


@dataclass(frozen=True)
class Preaggregator(Rule):
    b: int = field(init=False, repr=False)
    rule: Rule

    def __post_init__(self) -> None:
        if not isinstance(self.rule, Rule):
            raise TypeError(f"rule must be a rule such as Median(b=2); got {self.rule!r:.60}")
        object.__setattr__(self, "b", self.rule.b)
        super().__post_init__()

    @property
    def _takes_tensors(self) -> bool:  # type: ignore[override]
        return self.rule._takes_tensors

    def _least_neighbours(self, b: int) -> int:
        return max(2 * b, self.rule._least_neighbours(b))

    def _least_vectors(self, b: int) -> int:
        return max(2 * b + 1, self.rule._least_vectors(b))

    def _with_b(self, b: int) -> Self:
        return replace(self, rule=self.rule._with_b(b))

    def _keyed(self, key: Sequence[int]) -> Self:
        return replace(self, rule=self.rule._keyed(key))

    def _shaped(self, shapes: Shapes) -> Self:
        shaped = self.rule._shaped(shapes)
        return self if shaped is self.rule else replace(self, rule=shaped)


@dataclass(frozen=True)
class NNM(Preaggregator):
    """Nearest-neighbour mixing: each vector becomes the mean of all but its b farthest.

    This is a step before another rule, which then screens the mixed vectors. Of m vectors in all:

        x ← the mean of the m − b vectors nearest to x, with x itself among them

    A node's own vector is one of the m, and is mixed like the others.

    Args:
        rule: The rule that follows, which also gives `b`. A node needs as many neighbours as that
            rule does, and at least 2b. A server needs at least 2b + 1 vectors.

    Examples:
        >>> import numpy as np
        >>> from bridge_flower.rules import Median
        >>> NNM(Median(b=1))(np.array([0.0]), np.array([[1.0], [5.0], [1e30]]))
        array([2.])
    """

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        mixed, rows = _mixed(neighbours + own, b), np.arange(len(neighbours) + 1)
        return self.rule._screen(mixed.take(rows[-1:]), mixed.take(rows[:-1]), b)

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        return self.rule._aggregate(_mixed(vectors, b), b)


@dataclass(frozen=True)
class Bucketing(Preaggregator):
    """Bucketing: the rule sees the means of random groups of neighbours.

    This is a step before another rule. The neighbours are shuffled and cut into groups, of which
    the last may be smaller. The node's own vector w is in no group:

        y = rule(w, the mean of each group)

    Args:
        rule: The rule that follows, which also gives `b`. There must be as many groups as that rule
            needs vectors, and at least 2b at a node or 2b + 1 at a server.
        size: How many vectors a group has, from 1 to 10,000.
        seed: The seed of the shuffle. A direct call always draws the same groups from it. Runs and
            strategies draw new groups in each round.

    Examples:
        >>> import numpy as np
        >>> from bridge_flower.rules import Median
        >>> Bucketing(Median(), size=2)(np.array([0.0]), np.array([[1.0], [7.0]]))
        array([2.])
    """

    size: int = option(2, "How many vectors a group has.", 1, 10_000)
    seed: int = option(0, "Changes the groups.")

    def _least_neighbours(self, b: int) -> int:
        return self.size * (super()._least_neighbours(b) - 1) + 1

    def _least_vectors(self, b: int) -> int:
        return self.size * (super()._least_vectors(b) - 1) + 1

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        return self.rule._screen(own, self._buckets(neighbours), b)

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        return self.rule._aggregate(self._buckets(vectors), b)

    def _keyed(self, key: Sequence[int]) -> Self:
        [seed] = np.random.SeedSequence([self.seed, *key]).generate_state(1).tolist()
        return replace(self, rule=self.rule._keyed([seed]), seed=seed)

    def _buckets(self, vectors: Stack) -> Stack:
        order = np.random.default_rng(self.seed).permutation(len(vectors))
        return _means(vectors, np.split(order, range(self.size, len(order), self.size)))


@dataclass(frozen=True)
class ARC(Preaggregator):
    """Adaptive robust clipping: the longest few differences are clipped to the next longest.

    This is a step before another rule, from Allouah et al. Of m vectors x in all, with the node's
    own w among them, and with k = ⌊2b (m − b) / m⌋:

        x ← w + (x − w) min(1, τ / ‖x − w‖), where τ is the (k + 1)-th largest ‖x − w‖

    A server puts the coordinate-wise median in place of w. The paper clips gradients, so it
    measures from zero. The length of a model says little, which is why that is not the default.

    Args:
        rule: The rule that follows, which also gives `b`. A node needs as many neighbours as that
            rule does, and at least 2b. A server needs at least 2b + 1 vectors.
        from_zero: Put zero in place of w, as the paper does. Set it for gradients or updates.

    Examples:
        >>> import numpy as np
        >>> from bridge_flower.rules import TrimmedMean
        >>> neighbours = np.array([[1.0], [2.0], [3.0], [4.0], [6.0], [1e30], [1e30]])
        >>> ARC(TrimmedMean(b=2))(np.array([0.0]), neighbours)  # the last three become 4
        array([2.75])
    """

    from_zero: bool = option(False, "Clip the vectors themselves, and not their differences.")

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        clipped, rows = self._clipped(neighbours + own, b, own[0]), np.arange(len(neighbours) + 1)
        return self.rule._screen(clipped.take(rows[-1:]), clipped.take(rows[:-1]), b)

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        centre = vectors[0] if self.from_zero else vectors.median()
        return self.rule._aggregate(self._clipped(vectors, b, centre), b)

    def _clipped(self, vectors: Stack, b: int, centre: Layers) -> Stack:
        if self.from_zero:
            centre = [zeros_like(layer) for layer in centre]
        count, distances, origin = len(vectors), vectors.distances_to(centre), stack_of([centre])
        factors = clipping_factors(distances, largest(distances, 2 * b * (count - b) // count + 1))
        clipped = [vectors[row] for row in range(count)]
        for row in np.flatnonzero(factors < 1)[:, None]:
            clipped[row.item()] = moved(origin, vectors.take(row), factors[row])
        return stack_of(clipped)


def _mixed(vectors: Stack, b: int) -> Stack:
    nearest = vectors.squared_distances().argsort(axis=1, kind="stable")[:, : len(vectors) - b]
    # Most vectors leave out the same few, so there are far fewer means than vectors.
    groups, group_of = np.unique(np.sort(nearest, axis=1), axis=0, return_inverse=True)
    return _means(vectors, list(groups)).take(group_of.ravel())


def _means(vectors: Stack, groups: list[Indices]) -> Stack:
    # Unlike a weighted sum, this mean cannot round up to infinity, which no rule may be given.
    return stack_of(vectors.take(group).trimmed_mean(0) for group in groups)
