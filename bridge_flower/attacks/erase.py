"""An attack on one class, which costs the mean accuracy little."""

from typing import Any

import numpy as np

from bridge_flower.attacks.base import View
from bridge_flower.attacks.layers import layers_of, reach
from bridge_flower.attacks.omniscient import unit

TEACHERS = "erase.teachers"
"""The number of rounds that were counted, and then each class's teachers in them."""
COUNTED_ROUNDS = 10
"""After that the victim is fixed, since the attack itself changes who teaches what."""


def erase(view: View) -> Any:
    """The updates of those who teach the rarest class, reversed, so that it has an honest shape.

    Where the last layer has no bias for each class, it reverses the vector that is most alone.
    """
    if (bias := _victims_bias(view)) is None:
        apart = view._heard.squared_distances() + np.diag(np.full(len(view._heard), np.inf))
        weights = np.arange(len(apart)) == apart.min(axis=1).argmax()
    else:
        weights = np.maximum(view.honest[:, bias] - view.mean[bias], 0, dtype=float) ** 2
    if not weights.any():
        return view.mean
    [teachers] = view._heard.mean(weights.astype(float))
    return view.mean - view.scale * reach(view, slice(None)) * unit(teachers - view.mean)


def _victims_bias(view: View) -> int | None:
    """A node raises the biases of the classes that it has. The rarest is raised by the fewest."""
    biases = layers_of(view)[-1][-1]
    if len(biases.shape) != 1 or biases.outputs < 2:
        return None
    tally = view._notes.get(TEACHERS, np.zeros(1 + biases.outputs))
    raised = np.maximum(view.honest[:, biases.place] - view._start[biases.place], 0, dtype=float)
    if tally[0] < COUNTED_ROUNDS and raised.any():
        # So a node with a few samples of a class counts for little beside one with many.
        teachers = raised.sum(axis=0) ** 2 / np.maximum(np.square(raised).sum(axis=0), 1e-300)
        view._notes[TEACHERS] = tally = tally + np.append(1, teachers)
    if not tally[0]:
        return None
    return int(biases.place.start + np.where(tally[1:] > 0, tally[1:], np.inf).argmin())
