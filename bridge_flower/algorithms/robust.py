"""The recommended defence. docs/robust.md says what it withstands."""

import math
from dataclasses import dataclass

import numpy as np

from bridge_flower.algorithms.base import StepContext
from bridge_flower.algorithms.step_first import StepFirst
from bridge_flower.algorithms.training import Training
from bridge_flower.common import State, Vector
from bridge_flower.common.gpu import download
from bridge_flower.defences.inbox import Inbox
from bridge_flower.rules.axes import Axes, axes_shapes
from bridge_flower.rules.base import Shapes
from bridge_flower.rules.robust import Robust, clipped_mean, matrices

STEP_DECAY = 0.9
"""The weight of the past in the running mean of steps, for each batch."""
EARLY_ROUNDS, AXES_ROUNDS = 16, 16
"""The axes are found in each of the early rounds, and after those once in so many."""


@dataclass(frozen=True)
class RobustGossip(StepFirst):
    """The recommended defence, for neural networks and non-IID data too.

    A node sends its model plus the running mean of its steps, which takes most of the noise out of
    the honest spread. Its next model is `rules.Robust` of what everyone sent. Finding that rule's
    axes costs more than using them, and they change slowly, so the state keeps them as `axes`.
    """

    b: int
    _takes_tensors = True

    @property
    def min_neighbours(self) -> int:
        return Robust(self.b).min_neighbours

    def start(self, w: Vector, turn: StepContext) -> State:
        places = _axes_places(w, turn.objective._shapes)
        size = sum(math.prod(shape) for shapes in places.values() for shape in shapes)
        return super().start(w, turn) | {"axes": np.zeros(size, np.float32)}

    def combine(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        own, shapes, round = inbox.own[0], turn.objective._shapes, turn.clock.round
        if (b := inbox.faults(self.b, lambda b: Robust(b).min_neighbours)) is None:
            return {"w": own[0]}
        kept = download(state["axes"])
        due = round < EARLY_ROUNDS or round % AXES_ROUNDS == 0 or not _holds_axes(kept)
        axes = {} if due else _unpacked(kept, _axes_places(own[0], shapes))
        [w] = clipped_mean(inbox.neighbours + inbox.own, len(inbox), b, shapes, axes)
        if not (due and axes):
            return {"w": w}
        return {
            "w": w,
            "axes": np.concatenate([side.ravel() for two in axes.values() for side in two]),
        }

    def smooth(self, state: State, step: Vector, turn: StepContext) -> State:
        if isinstance(turn.objective, Training) or turn.optimiser._averages:
            return {"step": step}  # it is a mean over many batches already
        round = turn.clock.round
        decay = min(STEP_DECAY**turn.optimiser.local_steps, round / (round + 1))
        return {"step": decay * state["step"] + (1 - decay) * step}


def _holds_axes(packed: Vector) -> bool:
    """They are zeros until they are first found. The first entry nearly always settles it."""
    return bool(packed.size and (packed[0] or packed.any()))


def _axes_places(w: Vector, shapes: Shapes) -> dict[int, list[tuple[int, int]]]:
    return {
        number: axes_shapes(matrix.outputs, matrix.inputs)
        for number, matrix in enumerate(matrices([w], shapes))
        if matrix.has_axes
    }


def _unpacked(packed: Vector, places: dict[int, list[tuple[int, int]]]) -> dict[int, Axes]:
    axes, start = {}, 0
    for number, shapes in places.items():
        sides = []
        for shape in shapes:
            sides.append(packed[start : (start := start + math.prod(shape))].reshape(shape))
        axes[number] = Axes(*sides)
    return axes
