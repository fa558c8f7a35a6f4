"""PoisonedFL (Xie, Fang and Gong 2024), which pushes each coordinate one way in all rounds."""

import math
from typing import Any

import numpy as np

from bridge_flower.attacks.base import View
from bridge_flower.attacks.layers import from_mean
from bridge_flower.attacks.moves import last_move, model_of, move_notes
from bridge_flower.attacks.omniscient import length, unit
from bridge_flower.attacks.tailored import pattern
from bridge_flower.common import Vector

TEST_EVERY, SHRINK, LEAST_FACTOR = 50, 0.7, 0.5
"""As in the authors' code."""
NORMAL_99 = 2.326

_NAME = "poisonedfl"
_SENT, _TESTED, _FACTOR = (f"{_NAME}.{note}" for note in ("sent", "tested", "factor"))
"""The last step's direction; the model at the last test; and that test's round and factor."""
NOTES = (*move_notes(_NAME), _SENT, _TESTED, _FACTOR)


def poisonedfl(view: View) -> Any:
    """A step with fixed random signs, scale times as long as the model's last move (PoisonedFL)."""
    model, move = model_of(view), last_move(view, _NAME)
    signs = np.sign(pattern(len(model)))
    # Each coordinate is sized by the part of the move that the attack itself did not cause.
    sizes = unit(np.abs(move - length(move) * view._notes.get(_SENT, 0)))
    view._notes[_SENT] = direction = (signs * sizes).astype(model.dtype)
    step = _factor(view, model, signs) * length(move) * direction
    return from_mean(view, model + step - view.mean[: len(model)])


def _factor(view: View, model: Vector, signs: Vector) -> float:
    """Lower the scale whenever the model has not drifted along the signs, by a binomial test."""
    notes = view._notes
    if _FACTOR not in notes:
        notes.update({_TESTED: model.copy(), _FACTOR: np.array([view.round, 1.0])})
    round, share = notes[_FACTOR].tolist()
    if view.round - round >= TEST_EVERY:
        agreement = np.sign(model - notes[_TESTED]) * signs
        drifts = agreement.sum() > NORMAL_99 * math.sqrt(np.count_nonzero(agreement))
        if not drifts and SHRINK * share * view.scale >= LEAST_FACTOR:
            share *= SHRINK
        notes.update({_TESTED: model.copy(), _FACTOR: np.array([view.round, share])})
    return float(share * view.scale)
