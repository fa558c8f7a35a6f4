"""The full-knowledge attacks of Fang, Cao, Jia and Gong (USENIX Security 2020).

Both push every coordinate against s, the sign of the honest mean step.
"""

import math
from typing import Any

import numpy as np

from bridge_flower.attacks.base import View

LEAST_STRIDE = 1e-5
"""The paper's search for λ gives up below this."""


def fang_krum(view: View) -> Any:
    """A step of −λs, with λ halved until Krum would choose it (Fang et al. 2020)."""
    signs, count = np.sign(view.mean - view._start), view.count
    between = view._heard.squared_distances()
    products = view._heard.inner_products([view._start], [signs], [signs])
    (squares, along, _), size = products[:-1].T, products[-1, 0]
    # Krum sums over the h − 2 nearest others, of which an attacker's copies are count − 1.
    nearest, beyond = max(len(between) - 2, 1), max(len(between) - count - 1, 1)

    def is_chosen(stride: float) -> bool:
        to_honest = squares + 2 * stride * along + stride**2 * size
        rows = np.sort(np.column_stack([between, *[to_honest] * count]))
        return bool(np.sort(to_honest)[:beyond].sum() <= rows[:, : nearest + 1].sum(axis=1).min())

    # The search starts from the paper's upper bound.
    tightest = np.sqrt(np.sort(between)[:, : nearest + 1]).sum(axis=1).min()
    stride = float(tightest / beyond + np.sqrt(squares.max())) / math.sqrt(signs.size)
    while LEAST_STRIDE <= stride < math.inf and not is_chosen(stride):
        stride /= 2
    return view._start - view.scale * stride * signs


def fang_trim(view: View) -> Any:
    """In each coordinate, a step beyond the honest ones, against their mean (Fang et al. 2020).

    It is uniform between the most contrary honest step, and 1 + scale times that or its share.
    """
    rising, factor = view.mean > view._start, 1 + view.scale
    edge = np.where(rising, view.honest.min(axis=0), view.honest.max(axis=0)) - view._start
    beyond = np.where((edge > 0) == rising, edge / factor, edge * factor)
    shares = view.rng.random((view.count, edge.size), np.float32)
    return view._start + edge + shares * (beyond - edge)
