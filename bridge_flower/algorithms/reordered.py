from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from bridge_flower.algorithms.base import Algorithm, Gossip, StepArguments, StepContext
from bridge_flower.algorithms.bridge import Bridge, precompute_screening, rule_for
from bridge_flower.algorithms.step_first import StepFirst
from bridge_flower.common import State
from bridge_flower.defences.inbox import Inbox
from bridge_flower.rules import Rule


@dataclass(frozen=True)
class Reordered(StepFirst):
    """Put before a rule or a gossip method: a node steps first, and then aggregates by it.

    x = w − ρ g(w)
    w ← rule(x, the neighbours' x)
    """

    rule: Rule | Gossip

    @property
    def min_neighbours(self) -> int:
        return self.rule.min_neighbours

    @property
    def _takes_tensors(self) -> bool:  # type: ignore[override]
        return self.rule._takes_tensors

    @property
    def rate_factor(self) -> float:  # type: ignore[override]
        return self.on_star().rate_factor

    @property
    def schedule(self) -> str:  # type: ignore[override]
        return self.on_star().schedule

    def caution(self, neighbours: int) -> str | None:
        return self.on_star().caution(neighbours)

    def fitted(self, dimension: int) -> Self:
        if isinstance(self.rule, Rule):
            return self
        return replace(self, rule=self.rule.fitted(dimension))

    def on_star(self) -> Algorithm:
        return Bridge(self.rule) if isinstance(self.rule, Rule) else self.rule

    def combine(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        if isinstance(self.rule, Rule):
            return {"w": inbox.screen(rule_for(self.rule, turn))}
        return {"w": self.rule.combine(inbox.own[0][0], inbox, turn)}

    def _precompute(self, steps: Sequence[StepArguments]) -> None:
        if isinstance(self.rule, Rule):
            precompute_screening(self.rule, steps)
        super()._precompute(steps)


def can_be_reordered(kind: type) -> bool:
    """Say whether a class aggregates by a rule or by `Gossip.combine`, and does nothing else."""
    if not issubclass(kind, Gossip):
        return issubclass(kind, Rule)
    methods = "start", "send", "step", "exchanges"
    return kind.communicates and all(getattr(kind, m) is getattr(Gossip, m) for m in methods)
