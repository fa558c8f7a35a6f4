from collections.abc import Sequence
from dataclasses import dataclass

from bridge_flower.algorithms.base import Algorithm, Turn, Visit, foresee_gradients
from bridge_flower.algorithms.inbox import Inbox, screen_all
from bridge_flower.algorithms.optimiser import OPTIMISER_KEYS, State
from bridge_flower.rules import Bulyan, Rule


@dataclass(frozen=True)
class Bridge(Algorithm):
    """BRIDGE (Fang, Yang and Bajwa, IEEE TSIPN 2022), with any rule.

    y = screen(w, the neighbours' w)
    w ← y − ρ g(w)
    """

    rule: Rule
    honours = OPTIMISER_KEYS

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

    def step(self, state: State, inbox: Inbox, turn: Turn) -> State:
        y = inbox.screen(self.rule._keyed(turn.key))
        return turn.descend(state, y)

    def _foresee(self, visits: Sequence[Visit]) -> None:
        if self.rule._keyed([0]) is self.rule:  # or each node screens with a rule of its own
            screen_all(self.rule, [inbox for _, inbox, _ in visits])
        foresee_gradients(visits)
