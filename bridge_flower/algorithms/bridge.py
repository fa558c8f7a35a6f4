from dataclasses import dataclass

from bridge_flower.algorithms.base import Algorithm, Inbox, State, Turn
from bridge_flower.rules import Bulyan, Rule


@dataclass(frozen=True)
class Bridge(Algorithm):
    """BRIDGE (Fang, Yang and Bajwa, IEEE TSIPN 2022).

    y = screen(w, the neighbours' w)
    w ← y − ρ g(w)

    With `from_screened` the gradient is g(y), which is not BRIDGE's order, but stays stable when
    g stands for many local steps.
    """

    rule: Rule
    from_screened: bool = False

    @property
    def min_neighbours(self) -> int:
        return self.rule.min_neighbours

    def caution(self, neighbours: int) -> str | None:
        if isinstance(self.rule, Bulyan) and neighbours == 4 * self.rule.b + 1:
            return "Bulyan trims all that it selects, so such a node learns alone"
        return None

    def step(self, state: State, inbox: Inbox, turn: Turn) -> State:
        y = inbox.screen(self.rule)
        gradient = turn.objective.gradient(y if self.from_screened else state["w"])
        return {"w": y - turn.rate * gradient}
