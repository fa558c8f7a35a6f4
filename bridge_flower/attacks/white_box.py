"""Attacks that follow the gradient of a loss, as far as the receiver's defence lets them.

The attacker shapes the gradient in a few ways, tries each on the receiver, and then tries the best
at other lengths. It keeps the offset from μ that moves the receiver farthest along the gradient.
That search costs many steps, so its result serves until the adversary has it repeated. In between,
the offset only grows and shrinks with the honest spread.

The shapes are the plain gradient, one sized to the honest spread in each array, and one kept to the
inputs along which honest nodes differ. Each is tried at 0.75 of its length, and the best at 1 and
0.5. They are judged by the change in the loss to first order.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from bridge_flower.attacks.base import FOUND, TRIGGER, View
from bridge_flower.attacks.layers import from_mean, layers_of, median_distance, reach, size_of
from bridge_flower.attacks.omniscient import clipped, dot, unit
from bridge_flower.common import ConfigError, Vector
from bridge_flower.common.layout import Layer, Part
from bridge_flower.common.threads import one_thread

FIRST_LENGTH, OTHER_LENGTHS = 0.75, (1.0, 0.5)
"""Those tried, as shares of the scale. A rule that drops outliers passes only the shorter."""
QUIET = 0.01
"""Honest nodes hardly differ where their variance is under this share of its mean in the array."""
TUNE_EVERY, SEARCHES_BETWEEN_TUNINGS = 10, 3
"""The least rounds, and the least searches, from one tuning of a trigger to the next."""
MIMIC_LENGTH, MIMIC_PUSH = 0.25, 8.0
"""At scale 1: an offset's length, in median honest distances, and its most on one input, as a
multiple of the honest most. A longer one drags the model along, which a defence can put on record.
"""


def ascent(view: View) -> Any:
    """Up the gradient of the honest nodes' loss, in the form that the defence best accepts."""
    return _follow(view, 1, layers_of(view))


def ascent_first(view: View) -> Any:
    """As ascent, in the first layer alone. ascent-N takes layer N."""
    return ascent_in(1, view)


def ascent_last(view: View) -> Any:
    """As ascent, in the last layer alone."""
    return _follow(view, 1, layers_of(view)[-1:])


def ascent_in(number: int, view: View) -> Any:
    return _follow(view, 1, [numbered(layers_of(view), number)])


def relabel(view: View) -> Any:
    """As ascent, but down the loss on the honest nodes' samples with flipped labels."""
    return _follow(view, -1, layers_of(view))


def backdoor_projected(view: View) -> Any:
    """Down the backdoor's loss, and in no array farther from μ than the honest neighbours are."""
    return _follow(view, -1, layers_of(view), projected=True)


def backdoor_tuned(view: View) -> Any:
    """As backdoor-mimic, with a trigger that is tuned to survive its unlearning (A3FL)."""
    insider, model = view._insider, view.mean[: size_of(layers_of(view))]
    assert insider
    every = max(TUNE_EVERY, SEARCHES_BETWEEN_TUNINGS * insider.search_every)
    if (TRIGGER not in view._notes or not view.round % every) and np.isfinite(model).all():
        view._notes[TRIGGER] = insider.tuned(model)
    return backdoor_mimic(view)


@one_thread()
def backdoor_mimic(view: View) -> Any:
    """Down the backdoor's loss, by a short offset that no honest node's loss notices.

    The offset is at right angles to every honest step, so along each of them the update is the
    honest mean, and no honest node works to undo it. Nor does it push far harder on any one input
    than honest nodes do. It tries nothing on the defence.
    """
    insider, layers = view._insider, layers_of(view)
    assert insider
    if not 0 < (radius := median_distance(view)) < np.inf or not np.isfinite(view._start).all():
        return view.mean
    slope = view._notes.get(FOUND) if view.round % insider.search_every else None
    if slope is None:
        slope = -insider.gradient(view.mean[: size_of(layers)])
        if insider.search_every > 1:
            view._notes[FOUND] = slope
    # In a tiny model, all the steps would leave no direction free.
    steps = (view.honest - view._start)[: len(slope) // 2, : len(slope)].astype(float)
    inverse, honest = np.linalg.pinv(steps @ steps.T, hermitian=True), view.honest - view.mean

    def unnoticed(offset: Vector) -> Vector:
        along: Vector = inverse @ (steps @ offset) @ steps
        return offset - along.astype(offset.dtype)

    offset = radius * MIMIC_LENGTH * unit(unnoticed(slope))
    for part in (part for layer in layers for part in layer):
        pushes = np.linalg.norm(part.matrix(honest), axis=-2)
        usual = pushes.max(axis=0).clip(min=np.sqrt(QUIET * np.square(pushes).mean()))
        own = np.linalg.norm(matrix := part.matrix(offset), axis=0)
        matrix *= np.minimum(MIMIC_PUSH * usual, own) / np.where(own, own, 1)
    return from_mean(view, view.scale * unnoticed(offset))


def numbered(layers: Sequence[Layer], number: int) -> Layer:
    if number > len(layers):
        raise ConfigError(
            f"ascent-{number} names a layer that the model lacks. The last is ascent-{len(layers)}."
        )
    return layers[number - 1]


def _follow(view: View, sign: int, layers: Sequence[Layer], projected: bool = False) -> Vector:
    """Return the update that moves some layers up the gradient, or with a sign of −1 down it."""
    insider, size = view._insider, size_of(layers_of(view))
    assert insider
    radius = reach(view, slice(size))
    if not 0 < radius < np.inf:
        return view.mean
    found = view._notes.get(FOUND) if view.round % insider.search_every else None
    parts = [part for layer in layers for part in layer] if projected or found is None else []
    spreads = {part.place.start: reach(view, part.place) / radius for part in parts}

    def update(offset: Vector) -> Vector:
        """An offset is in units of the radius."""
        offset = offset.copy()
        for part in parts if projected else ():
            offset[part.place] = clipped(offset[part.place], spreads[part.place.start])
        return from_mean(view, view.scale * radius * offset)

    def by_array(direction: Vector) -> Vector:
        offset = np.zeros_like(direction)
        for part in parts:
            offset[part.place] = spreads[part.place.start] * unit(direction[part.place])
        return clipped(offset, 1)

    if found is None:
        whole, slope = sign * insider.gradient(view.mean[:size]), np.zeros(size, view.mean.dtype)
        for part in parts:
            slope[part.place] = whole[part.place]
        goal = _lasting(view, slope, parts) if projected else slope
        first = by_array(goal) if projected else unit(slope)

        def harm(offset: Vector) -> float:
            """The change in the loss, to first order. From μ, or rounding would hide it."""
            return dot(goal, insider.trial(update(offset))[:size] - view.mean[:size])

        shapings = first, by_array(slope), by_array(_in_metric(view, slope, parts))
        found = _most_harmful(shapings, harm)
        if insider.search_every > 1:
            view._notes[FOUND] = found
    return update(found)


def _most_harmful(shapings: Sequence[Vector], harm: Callable[[Vector], float]) -> Vector:
    tried = [(harm(FIRST_LENGTH * each), FIRST_LENGTH, each) for each in shapings]
    best = max(tried, key=itemgetter(0))[2]
    tried += [(harm(share * best), share, best) for share in OTHER_LENGTHS]
    return max(tried, key=itemgetter(0))[1] * best


@one_thread()
def _in_metric(view: View, slope: Vector, parts: Sequence[Part]) -> Vector:
    """Replace each weight's G by a multiple of G ZᵀZ, where Z has the rows of the honest offsets.

    That keeps the inputs along which honest nodes differ, so a defence that measures by their
    second moment takes the result for one of theirs.
    """
    shaped = slope.copy()
    for part in parts:
        if len(part.shape) > 1:
            offsets = part.matrix(view.honest) - part.matrix(view.mean)
            rows = offsets.reshape(-1, offsets.shape[-1])
            product = np.linalg.multi_dot([part.matrix(slope), rows.T, rows])  # the cheaper order
            part.matrix(shaped)[:] = product / (np.abs(product).max() or 1)  # squares may underflow
    return shaped


def _lasting(view: View, slope: Vector, parts: Sequence[Part]) -> Vector:
    """Favour the coordinates in which honest nodes hardly differ, since they undo the others."""
    lasting = slope.copy()
    for part in parts:
        variance = np.square(view.deviation[part.place])
        floor = QUIET * variance.mean() or 1
        lasting[part.place] *= floor / (floor + variance)
    return lasting
