"""The first form of our own defence. Stored runs repeat by it, so its numbers must never change."""

from dataclasses import dataclass

from bridge_flower.algorithms.base import Algorithm, StepContext
from bridge_flower.algorithms.optimiser import OPTIMISER_KEYS
from bridge_flower.common import State, Vector
from bridge_flower.common.gpu import zeros_like
from bridge_flower.defences.inbox import Inbox
from bridge_flower.rules.robust_v1 import gated_mean

STEP_DECAY, TRAIL_DECAY = 0.9, 0.98


@dataclass(frozen=True)
class RobustV1Gossip(Algorithm):
    """The first form of `robust`, kept so that stored runs resume and repeat.

    It is BRIDGE with `rules.RobustV1` and two running means. A node moves by the mean of its recent
    steps, which takes the noise out of the honest spread, so that the radius is smaller. And it
    clips offsets along its drift, which a persistent attack would bend. The drift is w less the
    running mean of w, which the state holds as `trail`. Only its part at right angles to w is
    used, and not even that if it is under about 3% of the drift's length.
    """

    b: int
    honours = OPTIMISER_KEYS
    _takes_tensors = True

    @property
    def min_neighbours(self) -> int:
        return 2 * self.b + 1

    def start(self, w: Vector, turn: StepContext) -> State:
        return {"w": w, "step": zeros_like(w), "trail": w}

    def step(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        y = w = state["w"]
        drift = w - state["trail"]
        if (b := inbox.faults(self.b, lambda b: 2 * b + 1)) is not None:
            [y] = gated_mean(inbox.own, inbox.neighbours, b, [drift])
        changes = turn.descend(state, y)
        step = STEP_DECAY * state["step"] + (1 - STEP_DECAY) * (changes["w"] - y)
        for part in turn.objective._statistics:  # momentum would carry a variance below zero
            step[part] = changes["w"][part] - y[part]
        return changes | {"w": y + step, "step": step, "trail": w - TRAIL_DECAY * drift}
