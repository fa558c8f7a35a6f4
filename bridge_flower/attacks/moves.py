"""How a receiver's model moves from round to round, for the attacks that follow it."""

import numpy as np

from bridge_flower.attacks.base import View
from bridge_flower.attacks.layers import layers_of, size_of
from bridge_flower.common import Vector


def model_of(view: View) -> Vector:
    """Return the receiver's last aggregate, without any auxiliary vectors."""
    return view._start[: size_of(layers_of(view))]


def move_notes(attack: str) -> tuple[str, str]:
    return f"{attack}.model", f"{attack}.round"


def last_move(view: View, attack: str) -> Vector:
    """Return the model's move in a round, since an attack last asked. It needs `move_notes`.

    The first time, the honest mean step stands in for it.
    """
    model, (seen, when) = model_of(view), move_notes(attack)
    before, round = view._notes.get(seen), view._notes.get(when)
    view._notes.update({seen: model.copy(), when: np.array([view.round], float)})
    if before is None or round is None:
        return view.mean[: len(model)] - model
    return (model - before) / max(view.round - int(round[0]), 1)
