"""Attacks designed against defences that clip or fade a neighbour by its distance.

At scale 1, each malicious update is as far from μ as the farthest honest neighbour is. All of that
distance goes in one direction, which changes little from round to round.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from bridge_flower.attacks.base import View
from bridge_flower.attacks.layers import from_mean, layers_of, reach, size_of
from bridge_flower.attacks.omniscient import dot, unit
from bridge_flower.common import Vector


def rotate(view: View) -> Any:
    """μ, with each output unit of the last layer pushed towards the one before it."""
    return _at_the_edge(view, _rotation(view))


def sidestep(view: View) -> Any:
    """As rotate, but at right angles to the receiver's model."""
    return _at_the_edge(view, _sideways(view, _rotation(view)))


def graft(view: View) -> Any:
    """μ plus one fixed random pattern, at right angles to the receiver's model."""
    return _at_the_edge(view, _sideways(view, pattern(size_of(layers_of(view)))))


def starve(view: View) -> Any:
    """The mirror image in μ of the farthest honest neighbour, whose influence it cancels."""
    [farthest] = view._heard[int(view.distances(view.mean).argmax())]
    return view.mean + view.scale * (view.mean - farthest)


def _rotation(view: View) -> Vector:
    layers = layers_of(view)
    direction = np.zeros(size_of(layers), view.own.dtype)
    for part in layers[-1]:
        units = part.matrix(view.mean)
        # A single output has no other to change places with, so it changes its sign.
        part.matrix(direction)[:] = (
            np.roll(units, 1, axis=0) if units[1:].size else -units
        ) - units
    return direction


@lru_cache(maxsize=1)
def pattern(size: int) -> Vector:
    return np.random.default_rng(0).standard_normal(size, np.float32)


def _sideways(view: View, direction: Vector) -> Vector:
    """Leave out the axis of the receiver's model, along which a defence can check most strictly."""
    outward = unit(view.own[: len(direction)])
    return direction - dot(direction, outward) * outward


def _at_the_edge(view: View, direction: Vector) -> Vector:
    return from_mean(view, view.scale * reach(view, slice(len(direction))) * unit(direction))
