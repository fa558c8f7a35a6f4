"""What one node has received in one exchange."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bridge_flower.common import Indices, Mask, Vector
from bridge_flower.rules import Rule
from bridge_flower.rules.base import usable_b
from bridge_flower.rules.stacks.stack import Stack


@dataclass(slots=True)
class Inbox:
    """The well-formed, finite vectors that reached one node in one exchange, ordered by sender.

    A run makes the inbox, and hands it to `Algorithm.step` or `Gossip.combine`. `len(inbox)` is the
    number of vectors in it, which may be 0. At a server, the order depends on the vectors alone.

    Args:
        own: The vector that the node itself sent, in the form that the built-in rules read. At a
            server it is empty.
        neighbours: The neighbours' vectors in that form. `vectors()` gives them as an array.
        positions: Each sender's index among all the node's neighbours in the graph.
        weights: The Metropolis weight of each sender, 1 / (1 + the larger of the two degrees).
            At a server it is 1.
        rejected: The positions of the neighbours whose vector arrived, but was malformed, was not
            finite, or was excluded by the detector.
        unscreened: Whether too few vectors arrived to screen. `screen` and `faults` set it, and
            the run then counts the step under that name.
        missing: How many more neighbours were listened to, and sent nothing.
    """

    own: Stack
    neighbours: Stack
    positions: Indices
    weights: Vector
    rejected: Indices
    unscreened: bool = False
    missing: int = 0

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def asked(self) -> int:
        """How many neighbours were listened to."""
        return len(self) + len(self.rejected) + self.missing

    @property
    def _pool(self) -> Stack:
        """The neighbours' vectors, and then any own one."""
        return self.neighbours + self.own if len(self.own) else self.neighbours

    def vectors(self) -> Vector:
        """Copy the neighbours' vectors into one array.

        Returns:
            An array with a row for each sender, of shape (n, d).
        """
        return self.neighbours.matrix()

    def screen(self, rule: Rule) -> Vector:
        """Apply an aggregation rule to the node's own vector and its neighbours'.

        Args:
            rule: The rule, such as `TrimmedMean(b=2)`.

        Returns:
            The screened vector, or the node's own if too few vectors arrived for the rule.
        """
        if (b := self.faults(rule.b, rule._least_neighbours)) is None:
            return self.own[0][0]
        return rule._screen(self.own, self.neighbours, b)[0]

    def faults(self, b: int, least_neighbours: Callable[[int], int]) -> int | None:
        """Work out how many Byzantine vectors to screen for, as the built-in rules do.

        A rejected vector was surely a fault. So if too few vectors are left, `b` is lowered as far
        as needed, by at most the number rejected.

        Args:
            b: The number of Byzantine neighbours to tolerate.
            least_neighbours: A function that says how many vectors are needed for a given `b`.

        Returns:
            The `b` to screen with, or None if there are too few vectors even for the lowest.
        """
        usable = usable_b(b, least_neighbours, len(self), len(self.rejected))
        self.unscreened |= usable is None
        return usable

    def mix(self) -> Vector:
        """Take the Metropolis average of the node's own vector and its neighbours', unscreened.

        Returns:
            The weighted mean. The weight of a neighbour that is not in the inbox goes to the node.
        """
        weights = np.append(self.weights, 1 - self.weights.sum())
        return (self.neighbours + self.own).weighted_sum(weights)[0]

    def mean_of(self, rows: Indices) -> Vector:
        """Average some of the neighbours' vectors.

        Args:
            rows: A NumPy array of one or more indices, which count the rows of `vectors()`.

        Returns:
            Their mean, with equal weights.
        """
        return self.neighbours.take(rows).mean()[0]

    def without(self, unwanted: Mask | None) -> "Inbox":
        """Leave some senders out.

        Args:
            unwanted: A boolean array with an entry for each sender, true for those to leave out.
                None leaves out nobody.

        Returns:
            An inbox in which they count as rejected.
        """
        if unwanted is None:
            return self
        rejected = np.append(self.rejected, self.positions[unwanted])
        return replace(
            self.take(np.flatnonzero(~unwanted)), rejected=rejected, missing=self.missing
        )

    def take(self, rows: Indices) -> "Inbox":
        """Keep some senders, in a given order.

        Args:
            rows: A NumPy array of indices, which count the rows of `vectors()`.

        Returns:
            An inbox in which the others count as missing.
        """
        return replace(
            self,
            neighbours=self.neighbours.take(rows),
            positions=self.positions[rows],
            weights=self.weights[rows],
            missing=self.missing + len(self) - len(rows),
        )


def share_distances(inboxes: Sequence[Inbox]) -> None:
    """Have a pair of vectors measured once, however many of these inboxes hold it."""
    inboxes[0].own.share_distances([(inbox.neighbours, inbox.own) for inbox in inboxes])
