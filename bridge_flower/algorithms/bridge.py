from collections.abc import Sequence
from dataclasses import dataclass

from bridge_flower.algorithms.base import (
    Algorithm,
    StepArguments,
    StepContext,
    precompute_gradients,
)
from bridge_flower.algorithms.optimiser import OPTIMISER_KEYS
from bridge_flower.common import State
from bridge_flower.defences.inbox import Inbox
from bridge_flower.rules import Bulyan, Rule
from bridge_flower.rules.base import usable_b


@dataclass(frozen=True)
class Bridge(Algorithm):
    """BRIDGE (Fang, Yang and Bajwa, IEEE TSIPN 2022), with any rule.

    With the trimmed mean it is `bridge-t`, the default.

    y = screen(w, the neighbours' w)
    w ← y − ρ g(w)
    """

    rule: Rule
    honours = OPTIMISER_KEYS
    _descends_from_own = True

    @property
    def min_neighbours(self) -> int:
        return self.rule.min_neighbours

    @property
    def _takes_tensors(self) -> bool:  # type: ignore[override]
        return self.rule._takes_tensors

    def caution(self, neighbours: int) -> str | None:
        if isinstance(self.rule, Bulyan) and neighbours == 4 * self.rule.b + 1:
            return "Bulyan trims all that it selects, so such a node learns alone"
        return None

    def step(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        y = inbox.screen(rule_for(self.rule, turn))  # usually done already, by `_precompute`
        return turn.descend(state, y)

    def _precompute(self, steps: Sequence[StepArguments]) -> None:
        precompute_screening(self.rule, steps)
        precompute_gradients(steps)


def rule_for(rule: Rule, turn: StepContext) -> Rule:
    """Return a rule as one node applies it in one exchange."""
    return rule._keyed(turn.key)._shaped(turn.objective._shapes)


def precompute_screening(rule: Rule, steps: Sequence[StepArguments]) -> None:
    """Screen many nodes' inboxes in one call. `inbox.screen(rule)` then returns the result."""
    if rule_for(rule, steps[0][2]) is not rule:  # each node screens with a rule of its own
        return
    inboxes, cases = [], []
    for _, inbox, _ in steps:
        b = usable_b(rule.b, rule._least_neighbours, len(inbox), len(inbox.rejected))
        if b is not None:
            inboxes.append(inbox)
            cases.append((inbox.own, inbox.neighbours, b))
    for inbox, [y] in zip(inboxes, rule._screen_all(cases), strict=True):
        inbox._keep(rule, y)
