import math
from dataclasses import dataclass

import numpy as np

from bridge_flower.algorithms.base import Gossip, StepContext
from bridge_flower.common import Vector
from bridge_flower.common.gpu import zeros_like
from bridge_flower.common.options import option
from bridge_flower.defences.inbox import Inbox


@dataclass(frozen=True)
class Balance(Gossip):
    """BALANCE: mixes half and half with the neighbours that are near, relative to its own norm.

    From Fang et al. 2024. In round t of T it accepts those within γ exp(−κ t / T) ‖w‖. A model
    that starts at zero needs a γ near 1, or it accepts nobody.
    """

    gamma: float = option(1.0, "γ, the first threshold, as a share of the node's norm.")
    kappa: float = option(1.0, "κ, how fast the threshold tightens.")
    takes_tensors = True

    def combine(self, w: Vector, inbox: Inbox, turn: StepContext) -> Vector:
        share = self.gamma * math.exp(-self.kappa * turn.clock.round / turn.rounds)
        norm = inbox.own.distances_to([zeros_like(w)])
        accepted = np.flatnonzero(inbox.neighbours.distances_to([w]) <= share * norm)
        return (w + inbox.mean_of(accepted)) / 2 if len(accepted) else w
