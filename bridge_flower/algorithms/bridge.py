from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from bridge_flower.algorithms.base import (
    Algorithm,
    StepArguments,
    StepContext,
    precompute_gradients,
    screened,
)
from bridge_flower.algorithms.optimiser import OPTIMISER_KEYS
from bridge_flower.common import State, Vector
from bridge_flower.defences.base import Defence
from bridge_flower.defences.inbox import Inbox
from bridge_flower.defences.robust import as_defence
from bridge_flower.rules import Bulyan, Rule


class ScreenFirst(Algorithm):
    """The base class of algorithms that screen by their `defence`, and `train` from the result."""

    defence: Defence

    def start(self, w: Vector, turn: StepContext) -> State:
        return {"w": w} | self.defence.start(turn.objective.layout, turn.degree)

    def step(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        return self.step_all([(state, inbox, turn)])[0]

    def step_all(self, steps: Sequence[StepArguments]) -> list[State]:
        results = screened(self.defence, steps)
        if self.descends_from_own:
            precompute_gradients([(turn, state["w"]) for state, _, turn in steps])
        return [
            memory | self.train(state, y, turn)
            for (state, _, turn), (y, memory) in zip(steps, results, strict=True)
        ]


@dataclass(frozen=True)
class Bridge(ScreenFirst):
    """BRIDGE (Fang, Yang and Bajwa, IEEE TSIPN 2022), with any rule.

    With the trimmed mean it is `bridge-t`.

    y = screen(w, the neighbours' w)
    w ← y − ρ g(w)
    """

    rule: Rule | Defence
    honours = OPTIMISER_KEYS
    descends_from_own = True

    @cached_property
    def defence(self) -> Defence:  # type: ignore[override]
        return as_defence(self.rule)

    @property
    def takes_tensors(self) -> bool:  # type: ignore[override]
        return self.defence.takes_tensors

    def caution(self, neighbours: int) -> str | None:
        if isinstance(self.rule, Bulyan) and neighbours == 4 * self.rule.b + 1:
            return "Bulyan trims all that it selects, so such a node learns alone"
        return None
