"""The layers of the model, as an attack sees them."""

import statistics
from collections.abc import Sequence

from bridge_flower.attacks.base import View
from bridge_flower.common import ConfigError, Vector
from bridge_flower.common.layout import Layer, Layout


def layers_of(view: View) -> list[Layer]:
    """Return the layers of the model, which auxiliary vectors may follow in what a node sends."""
    layers = Layout.of(view.shapes or [view.own.shape]).layers
    if (size := size_of(layers)) > view.own.size:
        raise ConfigError(
            f"This attack needs whole models, but the method sends {view.own.size} of the {size} "
            "parameters at a time. Choose another attack."
        )
    return layers


def size_of(layers: Sequence[Layer]) -> int:
    size: int = max(part.place.stop for part in layers[-1])
    return size


def reach(view: View, place: slice) -> float:
    """Return how far the farthest honest vector is from μ, in some of the coordinates."""
    return float(view._within(place).distances_to([view.mean[place]]).max())


def median_distance(view: View) -> float:
    """Return how far a typical honest vector is from μ."""
    return float(statistics.median(view.distances(view.mean).tolist()))


def from_mean(view: View, offset: Vector) -> Vector:
    """Return μ with an offset in its parameters. Any auxiliary vectors stay at their mean."""
    update = view.mean.copy()
    update[: len(offset)] += offset
    return update
