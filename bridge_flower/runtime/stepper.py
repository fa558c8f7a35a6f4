"""The node step: an algorithm, with the loss and the optimiser that it is run on."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from bridge_flower.algorithms.base import Algorithm, StepArguments, StepContext, checked_parameters
from bridge_flower.algorithms.objective import Objective
from bridge_flower.algorithms.optimiser import Optimiser, Stay
from bridge_flower.common import Clock, Purpose, State, Vector
from bridge_flower.common.gpu import typed_as, upload
from bridge_flower.defences.inbox import Inbox, share_distances

_BYTES_AT_ONCE = 2**25
"""Nodes with so much in parameters are stepped in one call. It bounds the results held."""


@dataclass
class Stepper:
    """It holds no node's state, and is the same on every host."""

    algorithm: Algorithm
    objective: Callable[[int, int], Objective]
    """Gives a node's loss in a round."""
    rate: Callable[[int], float]
    rounds: int = 1
    seed: int = 0
    optimiser: Optimiser = field(default_factory=Optimiser)
    gpu: Any = None
    """The torch device that holds the nodes' vectors, if they are not NumPy's."""
    completed: Callable[[State], State] = dict
    """Adds to a new or a stored state what the task keeps there, and may refuse a stored one."""
    _early: dict[tuple[int, int], Objective] = field(default_factory=dict, init=False, repr=False)
    """The objectives of `work_ahead`, by node and round, until the next step."""

    def context(self, node: int, clock: Clock, state: State, degree: int) -> StepContext:
        round, key = clock.round, (self.seed, Purpose.ALGORITHM, node, clock.round, clock.exchange)
        objective = self._early.get((node, round)) or self.objective(node, round)
        objective.start_from(state)
        optimiser = Stay() if objective.is_spent else self.optimiser
        return StepContext(
            clock, self.rounds, self.rate(round), objective, optimiser, degree, key, node
        )

    def start(self, node: int, w: Vector, round: int, degree: int) -> State:
        """Return the state of a node that starts from some parameters."""
        state, w = self.completed({}), upload(w, self.gpu)
        context = self.context(node, Clock(round), state, degree)
        return state | self.optimiser.start(w) | self.algorithm.start(w, context)

    def send(self, state: State, context: StepContext) -> Vector:
        return typed_as(self.algorithm.send(state, context), state["w"])

    def work_ahead(self, node: int, round: int, state: State) -> None:
        """Take the gradient that needs no packet, if the node's next step has one."""
        if self.algorithm.descends_from_own and not self.optimiser.from_screened:
            self._early = {(node, round): (objective := self.objective(node, round))}
            objective.start_from(state)
            objective.take_gradient_early(state["w"])

    def advance(self, steps: Sequence[StepArguments]) -> list[State]:
        """Return some nodes' next states. Nothing is changed."""
        for state, _, context in steps:
            context.objective.start_from(state)
        stepped = []
        for (state, _, context), changes in zip(steps, self.algorithm.step_all(steps), strict=True):
            stepped.append(new := state | changes | context.objective.state_changes())
            new["w"] = checked_parameters(new["w"], state["w"], self.algorithm)
        return stepped

    def advance_all(
        self, coming: Iterable[StepArguments], at_once: int
    ) -> Iterator[tuple[int, State, Inbox]]:
        """Yield each node's next state. So many inboxes at once share the distances they need."""
        coming = iter(coming)
        while steps := list(islice(coming, at_once)):
            if len(steps) > 1:
                share_distances([inbox for _, inbox, _ in steps])
            size = max(1, _BYTES_AT_ONCE // max(1, steps[0][0]["w"].nbytes))
            while group := steps[:size]:
                del steps[:size]  # so that the old states go as the new ones come
                for (_, inbox, context), state in zip(group, self.advance(group), strict=True):
                    yield context.node, state, inbox
        self._early = {}
