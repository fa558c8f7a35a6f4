from dataclasses import dataclass

import numpy as np

from bridge_flower.algorithms.base import Algorithm, StepContext
from bridge_flower.algorithms.bridge import Bridge
from bridge_flower.algorithms.step_first import StepFirst
from bridge_flower.common import State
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
    _takes_tensors = True

    @property
    def min_neighbours(self) -> int:
        return IOS(self.b).min_neighbours

    def on_star(self) -> Algorithm:
        return Bridge(IOS(self.b))  # a star's weights are all equal

    def combine(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        if (b := inbox.faults(self.b, lambda b: IOS(b).min_neighbours)) is None:
            return {"w": inbox.own[0][0]}
        pool = inbox.neighbours + inbox.own
        weights = np.append(inbox.weights, 1 - inbox.weights.sum())
        return {"w": pool.mean(survivors(pool.squared_distances(), b, 1, weights))[0]}
