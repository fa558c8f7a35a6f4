"""Attacks built from μ and σ, the mean and deviation of the receiver's honest neighbours."""

import math
import statistics
from typing import Any

import numpy as np

from bridge_flower.attacks.base import View
from bridge_flower.common import Vector


def sign_flip(view: View) -> Any:
    """−scale μ."""
    return -view.scale * view.mean


def ipm(view: View) -> Any:
    """−scale μ, with a small scale: the model reversed, where ipm-step reverses the step."""
    return sign_flip(view)


def ipm_step(view: View) -> Any:
    """The honest mean step, reversed and times the scale: inner product manipulation."""
    return view._start - view.scale * (view.mean - view._start)


def alie(view: View) -> Any:
    """μ − scale σ: "a little is enough" (Baruch, Baruch and Goldberg 2019)."""
    return view.mean - view.scale * view.deviation


def shrink(view: View) -> Any:
    """μ − scale σ sign(μ): as alie, but every coordinate towards zero."""
    return view.mean - view.scale * view.deviation * np.sign(view.mean)


def dissensus(view: View) -> Any:
    """What cancels the honest neighbours' pull on the receiver, scale times over."""
    return view.own - view.scale * len(view.honest) / view.count * (view.mean - view.own)


def mimic(view: View) -> Any:
    """A copy of the receiver's first honest neighbour."""
    return view.honest[0]


def min_max(view: View) -> Any:
    """μ − γσ, with the largest γ that leaves no honest vector farther than their diameter."""
    direction, diameter = unit(view.deviation), view._heard.squared_distances().max()
    squares, along, _ = view._heard.inner_products([view.mean], [direction], [direction])[:-1].T
    # A move of t is at the squared distance t² + 2 t along + squares from each honest vector.
    reach = (np.sqrt(np.maximum(along**2 + diameter - squares, 0)) - along).min()
    return view.mean - view.scale * float(reach) * direction


def min_sum(view: View) -> Any:
    """μ − γσ, with the largest γ whose sum of squared distances is within the honest ones'."""
    # Any point's sum is a constant plus h times its squared distance from μ.
    reach = float(view.distances(view.mean).max())
    return view.mean - view.scale * reach * unit(view.deviation)


def pull(view: View) -> Any:
    """The receiver's vector, moved against μ by a typical neighbour's distance."""
    reach = statistics.median(view.distances(view.own).tolist())
    return view.own - view.scale * reach * unit(view.mean)


def unit(vector: Vector) -> Vector:
    return vector / (length(vector) or 1)


def clipped(vector: Vector, limit: float) -> Vector:
    return vector * (limit / norm) if (norm := length(vector)) > limit else vector


def length(vector: Vector) -> float:
    return math.sqrt(dot(vector, vector))


def dot(one: Vector, other: Vector) -> float:
    """Not by BLAS, whose last bits depend on its threads."""
    return float(np.einsum("k,k->", one, other))
