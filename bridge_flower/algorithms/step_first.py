"""The other order of a round: a node steps, and then aggregates what everyone has stepped to."""

from abc import abstractmethod
from collections.abc import Sequence

from bridge_flower.algorithms.base import Algorithm, StepArguments, StepContext, checked_parameters
from bridge_flower.algorithms.objective import precompute_gradients_at
from bridge_flower.algorithms.optimiser import OPTIMISER_KEYS
from bridge_flower.common import State, Vector
from bridge_flower.common.gpu import typed_as, zeros_like
from bridge_flower.defences.inbox import Inbox


class StepFirst(Algorithm):
    """The base class of algorithms that step before they aggregate ("adapt, then combine").

        x = w − ρ g(w)
        w ← combine(x, the neighbours' x)

    The model that is evaluated is w. Since `send` must be cheap, each exchange ends with the step
    for the next, which the state holds as `step`. So the first exchange has no step before it, and
    the last round's step counts only if consensus steps follow.
    """

    honours = OPTIMISER_KEYS

    @abstractmethod
    def combine(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        """Return the aggregate as `"w"`, with any of the subclass's own entries that change.

        The node's own x is `inbox.own`.
        """

    def smooth(self, state: State, step: Vector, turn: StepContext) -> State:
        """Return as `"step"` what to send on top of w, given the step that training has just taken.

        `state` has the changes of `combine`, and still the previous `"step"`. Other entries may be
        returned too. It is not called in an exchange without training.
        """
        return {"step": step}

    def on_star(self) -> Algorithm:
        """Return what a server runs in its place. There the clients step first in any case."""
        return self

    def start(self, w: Vector, turn: StepContext) -> State:
        return {"w": w, "step": zeros_like(w)}

    def send(self, state: State, turn: StepContext) -> Vector:
        return state["w"] + state["step"]

    def step(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        combined = inbox._combined or self.combine(state, inbox, turn)
        y = checked_parameters(combined["w"], state["w"], self)
        if not turn.optimiser.trains:
            return combined | {"w": y, "step": zeros_like(y)}
        return combined | self.train(state | combined, y, turn)

    def train(self, state: State, y: Vector, turn: StepContext) -> State:
        """Make y the node's model, and take from it the step that the node sends next."""
        state = state | {"w": y}
        trained = turn.descend(state, y)
        step = typed_as(trained["w"] - y, y)
        smoothed = self.smooth(state, step, turn)
        if statistics := turn.objective._statistics:  # smoothing could take a variance below zero
            smoothed["step"] = smoothed["step"] + 0  # a copy, of an array or of a tensor
            for part in statistics:
                smoothed["step"][part] = step[part]
        return trained | smoothed | {"w": y}

    def _precompute(self, steps: Sequence[StepArguments]) -> None:
        """Each gradient is taken at an aggregate, so a batch of them needs all those first."""
        first, _, context = steps[0]
        if len(steps) == 1 or not context.objective._batches_at(first["w"]):
            return
        cases = []
        for state, inbox, turn in steps:
            combined = self.combine(state, inbox, turn)
            y = checked_parameters(combined["w"], state["w"], self)
            inbox._combined = combined | {"w": y}
            cases.append((turn.objective, y))
        precompute_gradients_at(cases)

    def _boosted(self, state: State, turn: StepContext, boost: float) -> State:
        return {"step": (1 + boost) * state["step"]}
