"""What BRIDGE is measured against: no screening, no neighbours, and no network at all."""

from dataclasses import dataclass

from bridge_flower.algorithms.base import Algorithm, Gossip, StepContext
from bridge_flower.algorithms.bridge import Bridge
from bridge_flower.common import Vector
from bridge_flower.defences.inbox import Inbox
from bridge_flower.defences.memoryless import Mean


@dataclass(frozen=True)
class Dgd(Gossip):
    """Decentralised gradient descent with Metropolis weights. One Byzantine node can steer it.

    w ← Σ a_i w_i − ρ g(w), over the node and its neighbours
    """

    takes_tensors = True

    def combine(self, w: Vector, inbox: Inbox, turn: StepContext) -> Vector:
        return inbox.mix()

    def on_star(self) -> Algorithm:
        return Bridge(Mean())


@dataclass(frozen=True)
class Local(Gossip):
    """Each node learns alone. Cooperating is only worth it above this."""

    communicates = False
    takes_tensors = True

    def combine(self, w: Vector, inbox: Inbox, turn: StepContext) -> Vector:
        return w


@dataclass(frozen=True)
class Centralized(Local):
    """One node learns from the data of all the honest nodes."""

    pools_data = True
