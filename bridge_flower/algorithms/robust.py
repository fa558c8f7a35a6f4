"""The recommended defence. docs/robust.md says what it withstands."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bridge_flower.algorithms.base import Algorithm, StepContext
from bridge_flower.algorithms.bridge import Bridge
from bridge_flower.algorithms.step_first import StepFirst
from bridge_flower.algorithms.training import Training
from bridge_flower.common import State, Vector
from bridge_flower.common.gpu import zeros_like
from bridge_flower.defences.base import Defence
from bridge_flower.defences.robust import RobustWithMemory
from bridge_flower.rules.robust import Robust

STEP_DECAY = 0.85
"""The weight of the past in the running mean of steps, for each batch."""

_TRAINED = "trained"
"""The round in which a server's client last trained. If it is sampled, its last step may be old."""
_NEVER = -(2**31)


@dataclass(frozen=True)
class RobustGossip(StepFirst):
    """The recommended defence, for neural networks and non-IID data too.

    A node sends its model plus the running mean of its steps, which takes most of the noise out of
    the honest spread. Its next model is `rules.Robust` of what everyone sent.
    """

    b: int
    takes_tensors = True

    @cached_property
    def defence(self) -> Defence:  # type: ignore[override]
        return RobustWithMemory(Robust(self.b))

    def on_star(self) -> Algorithm:
        return _RobustOnStar(self.defence, self)

    def smooth(self, state: State, step: Vector, turn: StepContext) -> State:
        if isinstance(turn.objective, Training) or turn.optimiser.averages:
            return {"step": step}  # it is a mean over many batches already
        round = turn.clock.round
        rounds = round - int(state[_TRAINED][0]) if _TRAINED in state else 1
        decay = min(STEP_DECAY ** (rounds * turn.optimiser.local_steps), round / (round + 1))
        return {"step": decay * state["step"] + (1 - decay) * step}


@dataclass(frozen=True)
class _RobustOnStar(Bridge):
    """A client sends the server's model plus the running mean of its own steps."""

    gossip: RobustGossip

    def start(self, w: Vector, turn: StepContext) -> State:
        return super().start(w, turn) | {"step": zeros_like(w), _TRAINED: np.array([_NEVER])}

    def train(self, state: State, y: Vector, turn: StepContext) -> State:
        if isinstance(turn.objective, Training):  # nothing is smoothed, so send it as the app does
            return turn.descend(state, y)
        changes = self.gossip.step_ahead(state, y, turn)
        return changes | {"w": y + changes["step"], _TRAINED: np.array([turn.clock.round])}
