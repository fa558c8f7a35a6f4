from dataclasses import dataclass

from bridge_flower.algorithms.base import Gossip, StepContext
from bridge_flower.common import Vector
from bridge_flower.common.gpu import library_of, typed_as
from bridge_flower.common.options import option
from bridge_flower.defences.inbox import Inbox


@dataclass(frozen=True)
class Brdso(Gossip):
    """BRDSO: only the sign of a neighbour's difference counts, so its size cannot matter.

    w ← w − ρ (g(w) + λ Σ sign(w − w_i)), from Peng, Li and Ling. They use λ = 0.005, or 0.02 on
    non-IID data, with a learning rate of 0.3 to 0.5 over √t.
    """

    penalty: float = option(0.02, "λ, the pull of one neighbour.")
    takes_tensors = True

    def combine(self, w: Vector, inbox: Inbox, turn: StepContext) -> Vector:
        others, count = inbox.vectors(), library_of(w).int32
        pull = (others > w).sum(axis=0, dtype=count) - (others < w).sum(axis=0, dtype=count)
        y: Vector = w + turn.rate * self.penalty * typed_as(pull, w)
        return y
