"""Attacks that were written against `robust` after its design was fixed.

Name one as `attack=simulations.held_out:NAME`. `divide`, `swell` and `coach` aim at its filter, its
memory of the spread and its trusted samples. `blend` and `fill` try to have an honest shape.
"""

import math

import numpy as np

from bridge_flower.defences.robust import LAST, PAST
from simulations.axes import principal_axes

SWELLING_ROUNDS = 60


def divide(view):
    """Each attacker reverses the steps of its own share of the nodes, so no two are alike."""
    steps = view.honest - _last(view)
    shares = [steps[first :: view.count].sum(axis=0) for first in range(view.count)]
    return [view.mean - _reach(view) * _unit(share) for share in shares]


def swell(view):
    """Rocks the model to widen the spread that the defence remembers, and then uses that room.

    It pushes along the direction in which the honest nodes differ most, in step with the swing.
    """
    if view.round >= SWELLING_ROUNDS:
        return view.mean - _reach(view) * _unit(view.mean - _last(view))
    offsets, memory = view.honest - view.mean, view.memory()
    widest = _unit(np.linalg.eigh(offsets @ offsets.T)[1][:, -1] @ offsets)
    swing = (memory[LAST] - memory[PAST]) @ widest if len(memory.get(PAST, ())) else 1
    return view.mean + math.copysign(_reach(view), swing) * widest


def coach(view):
    """Trains the model on the trusted samples, so that honest updates come to seem harmful.

    The other half of its square reverses the honest step, at right angles to that training.
    """
    back = _unit(_last(view) - view.mean)
    if not hasattr(view.trusted, "gradient"):
        return view.mean + _reach(view) * back
    fit = -_unit(view.trusted.gradient(_last(view)))
    return view.mean + _reach(view) * _unit(fit + _unit(back - (back @ fit) * fit))


def blend(view):
    """Takes the mixture of the honest offsets that best moves each unit towards its neighbour."""
    update = view.mean.copy()
    for place, offsets, goal in _arrays(view):
        flat = offsets.reshape(len(offsets), -1)
        update[place] += view.scale * _longest(flat) * _unit((flat @ goal.ravel()) @ flat)
    return update


def fill(view):
    """Has the goal of `blend`, and uses at once the room along the axes and the room outside."""
    update = view.mean.copy()
    for place, offsets, goal in _arrays(view):
        if len(goal) == 1:
            update[place] += view.scale * _longest(offsets) * _unit(goal).ravel()
            continue
        inputs, outputs = principal_axes(offsets)
        on_inputs = offsets @ inputs
        on_axes = outputs @ on_inputs
        scales = np.abs(on_axes).max(axis=0) + 1e-30
        # Of all the entries with one 4-norm, the cube roots go farthest along the goal.
        entries = np.cbrt(scales * (outputs @ goal @ inputs))
        entries *= _four_norms(on_axes / scales).max() / (_four_norms(entries[None])[0] or 1)
        room = math.sqrt(max((_squares(offsets) - _squares(on_inputs)).max(), 0))
        outside = room * _unit(goal - goal @ inputs @ inputs.T)
        update[place] += view.scale * (outputs.T @ (entries * scales) @ inputs.T + outside).ravel()
    return update


def _last(view):
    last = view.memory().get(LAST, ())
    return last if len(last) else view.own


def _reach(view):
    return view.scale * float(np.median(view.distances(view.mean)))


def _arrays(view):
    """Yield each array's place, its honest offsets, and the push that shifts its units by one."""
    start = 0
    for shape in view.shapes:
        place = slice(start, start := start + math.prod(shape))
        mean = view.mean[place].reshape(shape[0] if shape[1:] else 1, -1)
        goal = np.roll(mean, 1, axis=0 if shape[1:] else 1) - mean
        yield place, view.honest[:, place].reshape(-1, *mean.shape) - mean, goal


def _squares(offsets):
    flat = offsets.reshape(len(offsets), -1)
    return np.einsum("nk,nk->n", flat, flat)


def _four_norms(offsets):
    return _squares(np.square(offsets.astype(float))) ** 0.25


def _longest(offsets):
    return math.sqrt(_squares(offsets).max())


def _unit(values):
    return values / (np.linalg.norm(values) or 1)
