"""What one node has received in one exchange."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bridge_flower.common import Indices, Mask, Vector
from bridge_flower.rules import Rule
from bridge_flower.rules.base import screen, usable_b
from bridge_flower.rules.stack import Stack


@dataclass(slots=True)
class Inbox:
    """The well-formed, finite vectors that reached one node, ordered by sender."""

    own: Stack
    neighbours: Stack
    seats: Indices
    """Each sender's place among the node's neighbours in the graph."""
    weights: Vector
    """The Metropolis weight of each sender."""
    rejected: Indices
    """The seats of those whose vector arrived, but was malformed, not finite or excluded."""
    starved: bool = False
    """Set when there were too few to screen."""
    _foreseen: tuple[Rule, Vector] | None = field(default=None, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.seats)

    def vectors(self) -> Vector:
        """Return a copy of the neighbours' vectors, with a row for each."""
        return self.neighbours.matrix()

    def screen(self, rule: Rule) -> Vector:
        """Apply a rule. A node that heard from too few neighbours keeps its own vector."""
        foreseen, self._foreseen = self._foreseen, None
        if foreseen and foreseen[0] is rule:
            return foreseen[1]
        screened = screen(rule, self.own, self.neighbours, len(self.rejected))
        self.starved |= screened is None
        return (screened or self.own[0])[0]

    def faults(self, b: int, least_neighbours: Callable[[int], int]) -> int | None:
        """Return the `b` to screen with, as a rule would lower it, or None if too few are heard."""
        usable = usable_b(b, least_neighbours, len(self), len(self.rejected))
        self.starved |= usable is None
        return usable

    def mix(self) -> Vector:
        """Take the Metropolis average. The weight of a neighbour not heard stays with the node."""
        weights = np.append(self.weights, 1 - self.weights.sum())
        return (self.neighbours + self.own).weighted_sum(weights)[0]

    def mean_of(self, rows: Indices) -> Vector:
        return self.neighbours.take(rows).mean()[0]

    def without(self, unwanted: Mask) -> "Inbox":
        rows = np.flatnonzero(~unwanted)
        return replace(
            self,
            neighbours=self.neighbours.take(rows),
            seats=self.seats[rows],
            weights=self.weights[rows],
            rejected=np.append(self.rejected, self.seats[unwanted]),
        )


def screen_all(rule: Rule, inboxes: Sequence[Inbox]) -> None:
    """Screen many inboxes in one call. Each keeps its result until it is asked for it."""
    bs = [usable_b(rule.b, rule._least_neighbours, len(i), len(i.rejected)) for i in inboxes]
    ready = [(inbox, b) for inbox, b in zip(inboxes, bs, strict=True) if b is not None]
    results = rule._screen_all([(inbox.own, inbox.neighbours, b) for inbox, b in ready])
    for (inbox, _), [y] in zip(ready, results, strict=True):
        inbox._foreseen = rule, y


def share_distances(inboxes: Sequence[Inbox]) -> None:
    """Have a pair of vectors measured once, however many of these inboxes hold it."""
    inboxes[0].own.share_distances([(inbox.neighbours, inbox.own) for inbox in inboxes])
