"""Ruling out most of Krum's candidates by bounds on their distances, when there are many.

The bounds hold for any input. So the exact distances of those that are left give the same pick as
those of all, and an attacker can cost only time.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.common.threads import run_in_threads, threads_for
from bridge_flower.rules.kernels import gram
from bridge_flower.rules.stacks.stack import VAST

LEAST_VECTORS, LEAST_VALUES = 128, 1024
"""With fewer of either, it is as quick to measure every distance."""

_FLOAT_SUMS = 5e-5
"""Covers the rounding of the squared lengths here, and of the exact distances."""
_UNDERFLOW = 1e-28
"""The most that a block's product loses in float32 when it is tiny."""
_EPSILON = float(np.finfo(np.float32).eps)

Piece = tuple[Indices, Vector]
"""The addresses of one piece of each vector, and that piece of a centre."""


def shortlist(pieces: Sequence[Piece], candidates: int, terms: int, squared: bool) -> Indices:
    """Return those of the first vectors whose sum of `terms` nearest distances may be the least."""
    if (bounds := distance_bounds(pieces)) is None:
        return np.arange(candidates)

    def scores(squares: Vector) -> Vector:
        nearest = np.partition(squares, terms, axis=1)[:, : terms + 1]  # one is its own 0
        sums: Vector = (nearest if squared else np.sqrt(nearest)).sum(axis=1)
        return sums

    least, most = bounds
    floors = scores(least[:candidates])
    return np.flatnonzero(floors <= scores(most[[floors.argmin()]]))


def distance_bounds(pieces: Sequence[Piece]) -> tuple[Vector, Vector] | None:
    """Return the least and the most that each squared distance can be, unless a length is vast."""
    count, size = len(pieces[0][0]), sum(len(centre) for _, centre in pieces)
    threads = threads_for(len(pieces), count * size)
    calls = [partial(_products, pieces[k::threads]) for k in range(threads)]
    parts = run_in_threads(calls, count * size)
    tiles, squares = next(parts)
    with np.errstate(all="ignore"):
        for more_tiles, more_squares in parts:
            tiles, squares = tiles + more_tiles, squares + more_squares
    if not (squares < VAST / 4).all():  # or NaN, which the exact pass reports
        return None
    blocks = sum(math.ceil(len(centre) / gram.BLOCK) for _, centre in pieces)
    # By the Cauchy-Schwarz inequality, a product is out by at most this times the two lengths.
    share = (1 + gram.ROUNDING) ** 2 - 1 + (blocks + threads + 8) * _EPSILON
    return gram.bounds(tiles, squares, share, _FLOAT_SUMS, blocks * _UNDERFLOW)


def _products(pieces: Sequence[Piece]) -> tuple[Vector, Vector]:
    count = len(pieces[0][0])
    side = math.ceil(count / gram.LONG) * gram.LONG
    tiles = np.zeros((side // gram.SHORT, side // gram.LONG, gram.SHORT, gram.LONG), np.float32)
    squares = np.zeros(count)
    for piece in pieces:
        gram.add_products(*piece, tiles, squares)
    return tiles, squares
