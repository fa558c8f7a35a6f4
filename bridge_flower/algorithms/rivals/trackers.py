"""Gradient tracking: nodes send a running estimate s of the network's mean gradient with w.

At a constant learning rate these reach the exact optimum on non-IID data, where DGD stalls. They
screen nothing. Below, A is the Metropolis average over a node and its neighbours.
"""

import math
from dataclasses import dataclass

from bridge_flower.algorithms.base import Algorithm, StepContext
from bridge_flower.algorithms.objective import Objective
from bridge_flower.algorithms.optimiser import soft_threshold
from bridge_flower.common import State, Vector
from bridge_flower.common.gpu import joined, zeros_like
from bridge_flower.common.options import option
from bridge_flower.defences.inbox import Inbox


@dataclass(frozen=True)
class Next(Algorithm):
    """NEXT with a linear surrogate: gradient tracking that can carry an L1 term.

    From Di Lorenzo and Scutari, whose τ is `tau` times the number of nodes.

    x = prox(w − s / tau)
    w ← A(w + ρ (x − w))
    s ← A s + g(new w) − g(old w)
    """

    tau: float = option(1.0, "The surrogate's proximal weight, for each node.", 1e-12)
    honours = frozenset(["l1"])
    schedule = "constant"
    takes_tensors = True

    def start(self, w: Vector, turn: StepContext) -> State:
        gradient = turn.objective.gradient(w)
        return {"w": w, "s": gradient, "gradient": gradient}

    def send(self, state: State, turn: StepContext) -> Vector:
        w, s = state["w"], state["s"]
        x = soft_threshold(w - s / self.tau, turn.optimiser.l1 / self.tau)
        return joined(w + turn.rate * (x - w), s)

    def step(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        w, s = inbox.mix().reshape(2, -1)
        gradient = turn.objective.following(1).gradient(w)
        return {"w": w, "s": s + gradient - state["gradient"], "gradient": gradient}


@dataclass(frozen=True)
class _Sarah(Algorithm):
    """Tracks v, an estimate of the node's full gradient that each batch corrects."""

    period: int = option(0, "Rounds between full gradients; 0 is the root of the node's samples.")
    schedule = "constant"
    rate_factor = 0.3  # tracking is stable at under half the rate that DGD is
    takes_tensors = True

    def send(self, state: State, turn: StepContext) -> Vector:
        return joined(state["w"], state["s"])

    def _estimate(self, round: int, batch: Objective, v: Vector, old: Vector, w: Vector) -> Vector:
        whole = batch.whole()
        if round % (self.period or math.isqrt(whole.samples)) == 0:
            return whole.gradient(w)
        return v + batch.gradient(w) - batch.gradient(old)


@dataclass(frozen=True)
class DGet(_Sarah):
    """D-GET: gradient tracking with variance reduction, which updates w and then s.

    From Sun, Lu and Hong.

    w ← A w − ρ s
    s ← A s + v(new w) − v(old w)
    """

    def start(self, w: Vector, turn: StepContext) -> State:
        v = turn.objective.whole().gradient(w)
        return {"w": w, "s": v, "v": v}

    def step(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        w, s = inbox.mix().reshape(2, -1)
        w = w - turn.rate * state["s"]
        v = self._estimate(turn.clock.round + 1, turn.objective, state["v"], state["w"], w)
        return {"w": w, "s": s + v - state["v"], "v": v}


@dataclass(frozen=True)
class GtSarah(_Sarah):
    """GT-SARAH: gradient tracking with variance reduction, which updates s and then w.

    From Xin, Khan and Kar. Both s and v start at zero.

    s ← A s + v(w) − v(the w before)
    w ← A w − ρ s
    """

    def start(self, w: Vector, turn: StepContext) -> State:
        return {"w": w, "s": zeros_like(w), "v": zeros_like(w), "before": w}

    def step(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        w, s = inbox.mix().reshape(2, -1)
        v = self._estimate(
            turn.clock.round, turn.objective, state["v"], state["before"], state["w"]
        )
        s = s + v - state["v"]
        return {"w": w - turn.rate * s, "s": s, "v": v, "before": state["w"]}
