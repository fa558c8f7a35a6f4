"""An attack that does no harm but to stop the learning, and so leaves no push to detect."""

from typing import Any

from bridge_flower.attacks.base import View
from bridge_flower.attacks.layers import from_mean, median_distance
from bridge_flower.attacks.moves import model_of
from bridge_flower.attacks.omniscient import clipped, dot

LEAST_RESPONSE = 0.25
"""Of their share under a plain mean. A defence that gives less would make the step wild."""


def cancel(view: View) -> Any:
    """What keeps the receiver's model where it is, within scale median honest distances of μ.

    It starts from what would cancel under a plain mean, and twice corrects that by what is left of
    the move. The second time, it knows how much weight the defence gave the first correction.
    """
    model, limit = model_of(view), view.scale * median_distance(view)
    aggregate, share = view._aggregate or view.outcome, view.count / (view.count + len(view._heard))

    first = clipped((model - view.mean[: len(model)]) / share, limit)
    left = model - aggregate(from_mean(view, first))[: len(model)]
    second = clipped(first + left / share, limit)
    still_left = model - aggregate(from_mean(view, second))[: len(model)]
    if square := dot(second - first, second - first):
        share = max(dot(left - still_left, second - first) / square, LEAST_RESPONSE * share)
    return from_mean(view, clipped(second + still_left / share, limit))
