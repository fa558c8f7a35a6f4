from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from bridge_flower.algorithms.base import Algorithm, StepContext
from bridge_flower.algorithms.optimiser import OPTIMISER_KEYS
from bridge_flower.common import Mask, State, Vector
from bridge_flower.common.options import option
from bridge_flower.defences.inbox import Inbox


@dataclass(frozen=True)
class Kuwaranancharoen(Algorithm):
    """Filters by the distance from an agreed auxiliary point, and then by each coordinate.

    From Kuwaranancharoen, Xin and Sundaram. Nodes send w and a point u, which starts at the local
    minimiser. A node drops up to b neighbours that are farther from u than it is. Then it drops,
    in each coordinate, up to b values above its own and b below, averages the rest with its own,
    and steps from there. It updates u by the second filter alone.
    """

    b: int
    whole_vectors: bool = option(
        False, "Drop the whole vector of an extreme value; needs (2d + 1)b + 1 neighbours."
    )
    warm_up: int = option(100, "Gradient steps that find the local minimiser.")
    dimension: int | None = field(default=None, repr=False)
    honours = OPTIMISER_KEYS

    @property
    def min_neighbours(self) -> int:
        return self._least(self.b)

    def fitted(self, dimension: int) -> Self:
        return replace(self, dimension=dimension)

    def start(self, w: Vector, turn: StepContext) -> State:
        u, whole = w, turn.objective.whole()
        for _ in range(self.warm_up):
            u = u - turn.rate * whole.gradient(u)
        return {"w": w, "u": u}

    def send(self, state: State, turn: StepContext) -> Vector:
        return np.concatenate([state["w"], state["u"]])

    def step(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        w, u = state["w"], state["u"]
        if (b := inbox.faults(self.b, self._least)) is not None:
            ws, us = np.split(inbox.vectors(), 2, axis=1)
            distances = np.linalg.norm(np.vstack([ws, w]) - u, axis=1)
            ws = ws[~_above(distances[:-1, None], distances[-1:], b)[:, 0]]
            if self.whole_vectors:
                ws = ws[~(_above(ws, w, b) | _above(-ws, -w, b)).any(axis=1)]
            w, u = _filtered_mean(ws, w, 0 if self.whole_vectors else b), _filtered_mean(us, u, b)
        return {"u": u} | turn.descend(state | {"w": w}, w)

    def _least(self, b: int) -> int:
        return (2 * (self.dimension or 1) + 1 if self.whole_vectors else 3) * b + 1


def _above(rows: Vector, own: Vector, b: int) -> Mask:
    """Mark, in each column, the values above its own that are among the b greatest."""
    ranks = np.argsort(-rows, axis=0, kind="stable").argsort(axis=0)
    marked: Mask = (ranks < b) & (rows > own)
    return marked


def _filtered_mean(rows: Vector, own: Vector, b: int) -> Vector:
    ranked, kept = np.sort(rows, axis=0), np.ones(rows.shape, bool)
    if b:
        kept[:b] &= ranked[:b] >= own
        kept[-b:] &= ranked[-b:] <= own
    total = own + np.where(kept, ranked, 0).sum(axis=0)
    mean: Vector = total / (1 + kept.sum(axis=0)).astype(own.dtype)
    return mean
