from dataclasses import dataclass

from bridge_flower.algorithms.base import Gossip, StepContext
from bridge_flower.common import Vector
from bridge_flower.common.options import option
from bridge_flower.defences.inbox import Inbox
from bridge_flower.rules.clipped_gossip import clipped_gossip


@dataclass(frozen=True)
class MetropolisClipping(Gossip):
    """Metropolis gossip in which each neighbour's difference is clipped to a radius.

    This is `rules.ClippedGossip`, with the weights of the graph.
    """

    b: int
    radius: float = option(0.0, "The clipping radius; 0 sets it from the inbox.")
    takes_tensors = True

    @property
    def min_neighbours(self) -> int:
        return self.b + 1

    def combine(self, w: Vector, inbox: Inbox, turn: StepContext) -> Vector:
        if (b := inbox.faults(self.b, lambda b: b + 1)) is None:
            return w
        return clipped_gossip(inbox.own, inbox.neighbours, inbox.weights, b, self.radius)[0]
