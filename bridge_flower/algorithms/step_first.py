"""The other order of a round: a node steps, and then aggregates what everyone has stepped to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from bridge_flower.algorithms.base import (
    Algorithm,
    Gossip,
    StepArguments,
    StepContext,
    checked_parameters,
    precompute_gradients,
    screened,
)
from bridge_flower.algorithms.bridge import Bridge
from bridge_flower.algorithms.optimiser import OPTIMISER_KEYS
from bridge_flower.algorithms.wrapper import Wrapper
from bridge_flower.common import State, Vector
from bridge_flower.common.gpu import typed_as, zeros_like
from bridge_flower.defences.base import Defence
from bridge_flower.defences.inbox import Inbox
from bridge_flower.rules import Rule


class StepFirst(Algorithm):
    """The base class of algorithms that step before they aggregate ("adapt, then combine").

        x = w − ρ g(w)
        w ← combine(x, the neighbours' x)

    The model that is evaluated is w. Since `send` must be cheap, each exchange ends with the step
    for the next, which the state holds as `step`. So the first exchange has no step before it, and
    the last round's step counts only if consensus steps follow.
    """

    honours = OPTIMISER_KEYS
    descends_from_own = False

    def combine(self, steps: Sequence[StepArguments]) -> list[tuple[Vector, State]]:
        """Return each node's aggregate, and the other entries of its state that change.

        A node's own x is `inbox.own`. By default the aggregate is that of its `defence`.
        """
        assert self.defence
        return screened(self.defence, steps)

    def smooth(self, state: State, step: Vector, turn: StepContext) -> State:
        """Return as `"step"` what to send on top of w, given the step that training has just taken.

        `state` has the changes of `combine`, and still the previous `"step"`. Other entries may be
        returned too. It is not called in an exchange without training.
        """
        return {"step": step}

    def start(self, w: Vector, turn: StepContext) -> State:
        memory = self.defence.start(turn.objective.layout, turn.degree) if self.defence else {}
        return {"w": w, "step": zeros_like(w)} | memory

    def send(self, state: State, turn: StepContext) -> Vector:
        return state["w"] + state["step"]

    def step(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        return self.step_all([(state, inbox, turn)])[0]

    def step_all(self, steps: Sequence[StepArguments]) -> list[State]:
        """Each gradient is taken at an aggregate, so a batch of them needs all those first."""
        combined = [
            (state | memory, checked_parameters(y, state["w"], self), turn, memory)
            for (state, _, turn), (y, memory) in zip(steps, self.combine(steps), strict=True)
        ]
        precompute_gradients([(turn, y) for _, y, turn, _ in combined])
        return [memory | self.step_ahead(state, y, turn) for state, y, turn, memory in combined]

    def step_ahead(self, state: State, y: Vector, turn: StepContext) -> State:
        """Make y the node's model, and take from it the step that the node sends next."""
        if not turn.optimiser.trains:
            return {"w": y, "step": zeros_like(y)}
        state = state | {"w": y}
        trained = turn.descend(state, y)
        step = typed_as(trained["w"] - y, y)
        smoothed = self.smooth(state, step, turn)
        # Smoothing could take a variance below zero.
        if statistics := turn.objective.layout.statistics:
            smoothed["step"] = smoothed["step"] + 0  # a copy, of an array or of a tensor
            for part in statistics:
                smoothed["step"][part] = step[part]
        return trained | smoothed | {"w": y}

    def boosted(self, state: State, turn: StepContext, boost: float) -> State:
        return {"step": (1 + boost) * state["step"]}


@dataclass(frozen=True)
class Reordered(StepFirst, Wrapper):
    """Put before a rule or a gossip method: a node steps first, and then aggregates by it.

    x = w − ρ g(w)
    w ← rule(x, the neighbours' x)
    """

    rule: Rule | Defence | Gossip

    @cached_property
    def algorithm(self) -> Algorithm:  # type: ignore[override]
        return self.rule if isinstance(self.rule, Gossip) else Bridge(self.rule)

    def fitted(self, dimension: int) -> Self:
        is_gossip = isinstance(rule := self.rule, Gossip)
        return replace(self, rule=rule.fitted(dimension)) if is_gossip else self  # type: ignore[union-attr]

    def combine(self, steps: Sequence[StepArguments]) -> list[tuple[Vector, State]]:
        if not isinstance(gossip := self.rule, Gossip):
            return super().combine(steps)
        return [(gossip.combine(inbox.own[0][0], inbox, turn), {}) for _, inbox, turn in steps]


def can_be_reordered(kind: type) -> bool:
    """Say whether a class aggregates by a defence or by `Gossip.combine`, and does nothing else."""
    if not issubclass(kind, Gossip):
        return issubclass(kind, Rule | Defence)
    methods = "start", "send", "step", "exchanges"
    return kind.communicates and all(getattr(kind, m) is getattr(Gossip, m) for m in methods)
