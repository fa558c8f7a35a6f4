from dataclasses import dataclass

from bridge_flower.algorithms.base import Algorithm, Turn
from bridge_flower.algorithms.inbox import Inbox
from bridge_flower.algorithms.optimiser import OPTIMISER_KEYS, State
from bridge_flower.common import Vector
from bridge_flower.gpu import zeros_like
from bridge_flower.rules.robust import gated_mean

STEP_MEMORY, TRAIL_MEMORY = 0.9, 0.98


@dataclass(frozen=True)
class Remembering(Algorithm):
    """The recommended defence, for unlike data too. docs/robust.md says what it withstands.

    It is BRIDGE with `rules.Robust` and two running means. A node moves by the mean of its recent
    steps, which takes the noise out of the honest spread, so that the gate is narrower. And it
    cuts offsets along the way that it has lately come, which a persistent lie would bend.
    """

    b: int
    honours = OPTIMISER_KEYS
    _takes_tensors = True

    @property
    def min_neighbours(self) -> int:
        return 2 * self.b + 1

    def start(self, w: Vector, turn: Turn) -> State:
        return {"w": w, "step": zeros_like(w), "trail": w}

    def step(self, state: State, inbox: Inbox, turn: Turn) -> State:
        y = w = state["w"]
        drift = w - state["trail"]
        if (b := inbox.faults(self.b, lambda b: 2 * b + 1)) is not None:
            [y] = gated_mean(inbox.own, inbox.neighbours, b, [drift])
        changes = turn.descend(state, y)
        step = STEP_MEMORY * state["step"] + (1 - STEP_MEMORY) * (changes["w"] - y)
        return changes | {"w": y + step, "step": step, "trail": w - TRAIL_MEMORY * drift}
