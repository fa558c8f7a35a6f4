from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bridge_flower.algorithms.base import Algorithm, StepArguments
from bridge_flower.algorithms.bridge import Bridge
from bridge_flower.algorithms.step_first import StepFirst
from bridge_flower.common import State, Vector
from bridge_flower.defences.inbox import Inbox
from bridge_flower.rules.ios import IOS, survivors


@dataclass(frozen=True)
class OriginalIOS(StepFirst):
    """IOS as Wu, Chen and Ling run it: a node steps first, and every mean has Metropolis weights.

    The set S starts as the x of the node and of its neighbours:

        x = w − ρ g(w)
        b times: remove from S the neighbour's x that is farthest from the weighted mean of S
        w ← the weighted mean of S
    """

    b: int
    takes_tensors = True

    @property
    def min_neighbours(self) -> int:
        return IOS(self.b).min_neighbours

    def on_star(self) -> Algorithm:
        return Bridge(IOS(self.b))  # a star's weights are all equal

    def combine(self, steps: Sequence[StepArguments]) -> list[tuple[Vector, State]]:
        return [(self._survivors_mean(inbox), {}) for _, inbox, _ in steps]

    def _survivors_mean(self, inbox: Inbox) -> Vector:
        if (b := inbox.faults(self.b, lambda b: IOS(b).min_neighbours)) is None:
            return inbox.own[0][0]
        pool = inbox.neighbours + inbox.own
        weights = np.append(inbox.weights, 1 - inbox.weights.sum())
        return pool.mean(survivors(pool.squared_distances(), b, 1, weights))[0]
