"""`rules.Robust` at a node, which remembers the rule's axes between rounds."""

import math
from dataclasses import dataclass

import numpy as np

from bridge_flower.common import State, Vector
from bridge_flower.common.gpu import download
from bridge_flower.common.layout import Layout
from bridge_flower.defences.base import Combined, Defence, Setting
from bridge_flower.defences.inbox import Inbox
from bridge_flower.rules.axes import Axes, axes_shapes
from bridge_flower.rules.robust import Robust, clipped_mean, matrices

EARLY_ROUNDS, AXES_ROUNDS = 16, 16
"""The axes are found in each of the early rounds, and after those once in so many."""


@dataclass(frozen=True)
class RobustWithAxes(Defence):
    """Finding the axes costs more than using them, and they change slowly."""

    b: int
    takes_tensors = True

    @property
    def min_neighbours(self) -> int:
        return Robust(self.b).min_neighbours

    def start(self, layout: Layout, senders: int) -> State:
        return {"axes": np.zeros(_size(_axes_places(layout)), np.float32)}

    def combine(self, memory: State, inbox: Inbox, setting: Setting) -> Combined:
        if (b := inbox.faults(self.b, lambda b: Robust(b).min_neighbours)) is None:
            return Combined(None, {})
        kept, places = download(memory["axes"]), _axes_places(setting.layout)
        round = setting.clock.round
        is_known = _holds_axes(kept) and kept.size == _size(places)
        due = round < EARLY_ROUNDS or round % AXES_ROUNDS == 0 or not is_known
        axes = {} if due else _unpacked(kept, places)
        model = clipped_mean(inbox.neighbours + inbox.own, len(inbox), b, setting.layout, axes)
        if not (due and axes):
            return Combined(model, {})
        packed = np.concatenate([side.ravel() for two in axes.values() for side in two])
        return Combined(model, {"axes": packed})


def _holds_axes(packed: Vector) -> bool:
    """They are zeros until they are first found. The first entry nearly always settles it."""
    return bool(packed.size and (packed[0] or packed.any()))


def _axes_places(layout: Layout) -> dict[int, list[tuple[int, int]]]:
    return {
        number: axes_shapes(matrix.outputs, matrix.inputs)
        for number, matrix in enumerate(matrices((layout.size,), layout))
        if matrix.has_axes
    }


def _size(places: dict[int, list[tuple[int, int]]]) -> int:
    return sum(math.prod(shape) for shapes in places.values() for shape in shapes)


def _unpacked(packed: Vector, places: dict[int, list[tuple[int, int]]]) -> dict[int, Axes]:
    axes, start = {}, 0
    for number, shapes in places.items():
        sides = []
        for shape in shapes:
            sides.append(packed[start : (start := start + math.prod(shape))].reshape(shape))
        axes[number] = Axes(*sides)
    return axes
