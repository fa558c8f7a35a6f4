"""Prefixes that alter another attack's updates, to get them past a defence with memory."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bridge_flower.attacks.base import Omniscient, View, as_updates
from bridge_flower.attacks.layers import median_distance
from bridge_flower.attacks.moves import last_move, model_of, move_notes
from bridge_flower.attacks.omniscient import clipped, unit
from bridge_flower.common import Vector
from bridge_flower.defences.robust import RECORD
from bridge_flower.defences.trusted import TrustedGradient
from bridge_flower.rules.stacks.backends import stack_of

LIKENESS = 0.6
"""The share of a scattered offset's square that all the attackers have in common."""
MOVE_DECAYS = np.array([0.5, 0.9])
"""The weights of the past in two running means of the moves: a guess of the next, and the trend."""
MOST_LEVELLING, CORRECTION = 0.7, 0.2
"""The most that is added along them, in median honest distances, and the share of its work that an
attacker undoes in a round."""
FLATTERY, MOST_HELPFUL = 0.9, 0.25
"""The quantile of the honest slopes to reach, and the share of the honest vectors to imitate."""

_MOVE = "level.move"

Disguise = Callable[[Vector], Vector]
"""Takes and returns offsets from μ, with a row for each attacker. It may write to them."""


def scatter(attack: Omniscient) -> Omniscient:
    """Each attacker sends something different, though their mean stays on the attack's line."""

    def prepare(view: View) -> Disguise | None:
        if view.count == 1:  # its noise alone cannot sum to zero
            return None
        # Signs cost a bit each. Sized by σ, they stand out in no coordinate.
        shape = view.count, view.own.size
        bits = np.frombuffer(view.rng.bytes(math.ceil(math.prod(shape) / 8)), np.uint8)
        draws = np.unpackbits(bits, count=math.prod(shape)).reshape(shape).astype(view.own.dtype)
        noise = (draws - draws.mean(axis=0)) * unit(view.deviation)
        room = view.scale * median_distance(view) if attack.must_arrive_whole else None

        def disguise(offsets: Vector) -> Vector:
            common, square = unit(offsets.mean(axis=0)), _mean_square(offsets)
            own = noise - _products(noise, common)[:, None] * common
            if room is None:
                offsets *= math.sqrt(LIKENESS)
            spare = (1 - LIKENESS) * square if room is None else max(room**2 - square, 0)
            offsets += math.sqrt(spare / (_mean_square(own) or math.inf)) * own
            return offsets

        return disguise

    return _disguised(attack, prepare)


def level(attack: Omniscient) -> Omniscient:
    """Each attacker does the median's work along the receiver's move and along its trend."""

    def prepare(view: View) -> Disguise | None:
        move = last_move(view, "level")
        earlier = view._notes[_MOVE].reshape(2, -1) if _MOVE in view._notes else move
        moves = move + MOVE_DECAYS[:, None].astype(move.dtype) * (earlier - move)
        view._notes[_MOVE] = moves.ravel()
        if not (gram := np.einsum("ik,jk->ij", moves, moves).astype(float)).any():
            return None
        # The two are often nearly parallel.
        inverse = np.linalg.pinv(gram, rcond=1e-3, hermitian=True)
        medians = [np.median(_honest_products(view, each)) for each in moves]
        wanted, most = medians - CORRECTION * _work(view), MOST_LEVELLING * median_distance(view)

        def disguise(offsets: Vector) -> Vector:
            lacking = wanted - np.column_stack([_products(offsets, each) for each in moves])
            added = np.einsum("ni,ik->nk", (lacking @ inverse).astype(moves.dtype), moves)
            offsets[:, : len(move)] += [clipped(each, most) for each in added]
            return offsets

        return disguise

    notes = *attack.notes, *move_notes("level"), _MOVE
    return replace(_disguised(attack, prepare), notes=notes, needs_start=True)


def flatter(attack: Omniscient) -> Omniscient:
    """Each attacker lowers the loss on the trusted samples as fast as the best honest nodes do."""

    def prepare(view: View) -> Disguise | None:
        if (trusted := view.trusted) is None:
            return None
        model = model_of(view)

        def slopes(offsets: Vector) -> Vector:
            """Return how fast each lowers the loss, up to a constant."""
            if isinstance(trusted, TrustedGradient):
                return _products(offsets, direction)
            return -trusted.rises([model], stack_of([view.mean + offset] for offset in offsets))

        if isinstance(trusted, TrustedGradient):
            direction, gain = -unit(trusted.gradient(model)), 1.0
            honest = _honest_products(view, direction)
        else:
            honest = -trusted.rises([model], view._heard)
            best = np.argsort(-honest, kind="stable")[: math.ceil(MOST_HELPFUL * len(honest))]
            direction = view._heard.take(best).mean()[0] - view.mean
            gain = honest[best].mean() - honest.mean()
        if not gain > 0:
            return None
        wanted = np.quantile(honest, FLATTERY)
        return lambda offsets: _added(offsets, (wanted - slopes(offsets)).clip(0) / gain, direction)

    return replace(_disguised(attack, prepare), needs_start=True)


def _disguised(attack: Omniscient, prepare: Callable[[View], Disguise | None]) -> Omniscient:
    """The attack's own trials are disguised too, so that it judges by what is really sent."""

    def craft(view: View) -> Any:
        if (disguise := prepare(view)) is None:
            return attack.craft(view)

        def sent(crafted: Any) -> Vector:
            rows = np.array(as_updates(crafted, view.own, view.count))
            is_malformed = rows.shape[1:] != view.own.shape
            return rows if is_malformed else view.mean + disguise(rows - view.mean)

        return sent(attack.craft(view._through(sent)))

    return replace(attack, craft=craft)


def _work(view: View) -> Vector:
    """Return what the receiver's `robust` has on record of each attacker. Others have nothing."""
    if (record := view.memory().get(RECORD)) is None:
        return np.zeros((view.count, 2))
    from bridge_flower.defences.records import TREND_WORK, WORK  # numba loads at first use

    return record[np.ix_(view._positions, [WORK, TREND_WORK])]


def _products(rows: Vector, direction: Vector) -> Vector:
    """A direction may leave out the auxiliary vectors. BLAS's last bits depend on its threads."""
    products: Vector = np.einsum("nk,k->n", rows[:, : len(direction)], direction)
    return products


def _honest_products(view: View, direction: Vector) -> Vector:
    place = slice(len(direction))
    return view._within(place).inner_products([view.mean[place]], [direction], [direction])[:-1, 1]


def _added(offsets: Vector, amounts: Vector, direction: Vector) -> Vector:
    offsets[:, : len(direction)] += amounts.astype(offsets.dtype)[:, None] * direction
    return offsets


def _mean_square(rows: Vector) -> float:
    return float(np.einsum("nk,nk->", rows, rows)) / len(rows)
