"""Algorithms that judge a neighbour by its loss on the node's own data."""

import math
from dataclasses import dataclass

import numpy as np

from bridge_flower.algorithms.base import Algorithm, Gossip, StepContext
from bridge_flower.algorithms.objective import Objective
from bridge_flower.common import State, Vector
from bridge_flower.common.gpu import zeros_like
from bridge_flower.common.options import option
from bridge_flower.defences.inbox import Inbox
from bridge_flower.rules.stacks.stack import Stack


@dataclass(frozen=True)
class Mozi(Gossip):
    """MOZI, or UBAR: mixes half and half with the near neighbours whose loss is no worse.

    From Guo et al. If none on the shortlist is as good as the node, it takes the best of them.
    """

    shortlist: float = option(0.4, "The share of the neighbours, nearest first, to try.", 0, 1)
    rate_factor = 1.4  # a node that keeps half the weight stays stable at a higher rate
    takes_tensors = True

    def combine(self, w: Vector, inbox: Inbox, turn: StepContext) -> Vector:
        if inbox.faults(0, lambda b: 1) is None:
            return w
        count = max(1, math.floor(round(self.shortlist * len(inbox), 9)))
        nearest = inbox.neighbours.distances_to([w]).argsort(kind="stable")[:count]
        losses = _losses(turn.objective, inbox.neighbours.take(nearest))
        kept = nearest[losses <= turn.objective.loss(w)]
        return (w + inbox.mean_of(kept if len(kept) else nearest[[losses.argmin()]])) / 2


@dataclass(frozen=True)
class RdSvm(Algorithm):
    """RD-SVM: drops the b neighbours with the worst loss, and takes an ADMM step with the rest.

    After Yang and Bajwa. With m the mean of those kept and f the node's loss:

    u ← u + (w − m) / 2ρ
    w ← argmin f(x) + u·x + ‖x − (w + m) / 2‖² / 2ρ, by a few gradient steps
    """

    b: int
    inner_steps: int = option(3, "Gradient steps on the ADMM subproblem.", 1, 1000)
    schedule = "constant"
    takes_tensors = True

    @property
    def min_neighbours(self) -> int:
        return self.b + 1

    def start(self, w: Vector, turn: StepContext) -> State:
        return {"w": w, "dual": zeros_like(w)}

    def step(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        w = mean = state["w"]
        if (b := inbox.faults(self.b, lambda b: b + 1)) is not None:
            ranked = _losses(turn.objective, inbox.neighbours).argsort(kind="stable")
            mean = inbox.mean_of(ranked[: len(inbox) - b])
        dual = state["dual"] + (w - mean) / (2 * turn.rate)
        anchor = (w + mean) / 2 - turn.rate * dual
        for _ in range(self.inner_steps):  # steps of ρ / 2, which converge wherever ρ L < 3
            w = (w + anchor - turn.rate * turn.objective.gradient(w)) / 2
        return {"w": w, "dual": dual}


def _losses(objective: Objective, vectors: Stack) -> Vector:
    """A loss that overflowed counts as the worst."""
    losses = objective.losses(vectors.matrix())
    return np.where(np.isfinite(losses), losses, np.inf)
