"""Attacks built from μ and σ, the mean and deviation of the receiver's honest neighbours."""

from typing import Any

import numpy as np

from bridge_flower.attacks.base import View
from bridge_flower.common import Vector


def sign_flip(view: View) -> Any:
    """−scale μ."""
    return -view.scale * view.mean


def ipm(view: View) -> Any:
    """−scale μ, with a small scale: inner product manipulation."""
    return sign_flip(view)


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
    centred, direction = (view.honest - view.mean).astype(np.float64), unit(view.deviation)
    products = centred @ centred.T
    squares, along = products.diagonal(), centred @ direction
    diameter = (squares[:, None] + squares - 2 * products).max()
    # A move of t is at the squared distance t² + 2 t along + squares from each honest vector.
    reach = (np.sqrt(np.maximum(along**2 + diameter - squares, 0)) - along).min()
    return view.mean - view.scale * reach * direction


def min_sum(view: View) -> Any:
    """μ − γσ, with the largest γ whose sum of squared distances is within the honest ones'."""
    # Any point's sum is a constant plus h times its squared distance from μ.
    reach = norms(view.honest - view.mean).max()
    return view.mean - view.scale * reach * unit(view.deviation)


def pull(view: View) -> Any:
    """The receiver's vector, moved against μ by a typical neighbour's distance."""
    return view.own - view.scale * np.median(norms(view.honest - view.own)) * unit(view.mean)


def norms(rows: Vector) -> Vector:
    lengths: Vector = np.sqrt(np.einsum("...k,...k->...", rows, rows))
    return lengths


def unit(vector: Vector) -> Vector:
    return vector / (norms(vector) or 1)
