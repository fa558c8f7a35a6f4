"""A defence with memory, which the package knows nothing of."""

from dataclasses import dataclass

import numpy as np

from bridge_flower.defences.base import Combined, Defence


@dataclass(frozen=True)
class Grudge(Defence):
    """Leaves out the b senders that have been farthest from the others, over the whole run."""

    b: int

    @property
    def min_neighbours(self):
        return 2 * self.b + 1

    def start(self, layout, senders):
        return {"grudge.pairs": np.zeros((senders, senders))}

    def combine(self, memory, inbox, setting):
        if len(inbox) <= self.b:
            return Combined(None, {})
        pairs, heard = memory["grudge.pairs"].copy(), np.ix_(inbox.positions, inbox.positions)
        pairs[heard] += inbox.neighbours.squared_distances()
        kept = np.sort(pairs[heard].sum(axis=1).argsort()[: len(inbox) - self.b])
        return Combined((inbox.neighbours.take(kept) + inbox.own).mean(), {"grudge.pairs": pairs})
