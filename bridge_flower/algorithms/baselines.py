"""What BRIDGE is measured against: no screening, no neighbours, and no network at all."""

from dataclasses import dataclass

from bridge_flower.algorithms.base import Algorithm, Inbox, State, Turn


@dataclass(frozen=True)
class Dgd(Algorithm):
    """Decentralised gradient descent with Metropolis weights. One liar can steer it.

    w ← Σ a_i w_i − ρ g(w), over the node and its neighbours
    """

    from_screened: bool = False
    """As in `Bridge`: take the gradient at the average."""

    def step(self, state: State, inbox: Inbox, turn: Turn) -> State:
        y = inbox.mix()
        gradient = turn.objective.gradient(y if self.from_screened else state["w"])
        return {"w": y - turn.rate * gradient}


@dataclass(frozen=True)
class Local(Algorithm):
    """Each node learns alone. Cooperating is only worth it above this."""

    communicates = False

    def step(self, state: State, inbox: Inbox, turn: Turn) -> State:
        return {"w": state["w"] - turn.rate * turn.objective.gradient(state["w"])}


@dataclass(frozen=True)
class Centralized(Local):
    """One node learns from the data of all the honest nodes."""

    pools_data = True
