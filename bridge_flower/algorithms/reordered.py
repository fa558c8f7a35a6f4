from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from bridge_flower.algorithms.base import Algorithm, Gossip, StepArguments
from bridge_flower.algorithms.bridge import Bridge
from bridge_flower.algorithms.step_first import StepFirst
from bridge_flower.algorithms.wrapper import Wrapper
from bridge_flower.common import State, Vector
from bridge_flower.defences.base import Defence
from bridge_flower.rules import Rule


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
