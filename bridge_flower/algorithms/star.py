"""Federated learning with a server, which is a node that has no data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bridge_flower.algorithms.base import (
    Algorithm,
    StepArguments,
    StepContext,
    precompute_gradients,
)
from bridge_flower.algorithms.consensus import step_without_training
from bridge_flower.algorithms.wrapper import Wrapper
from bridge_flower.common import State, Vector
from bridge_flower.defences.base import Defence
from bridge_flower.defences.inbox import Inbox
from bridge_flower.defences.memoryless import RuleDefence
from bridge_flower.rules import Krum, Median, Rule, TrimmedMean
from bridge_flower.server.sampling import Sample
from bridge_flower.server.screening import Outcome, Screening

TO_CLIENTS, TO_SERVER = 0, 1
"""The two exchanges of a round."""

ServerStrategy = Callable[[State, int, Outcome], State]
"""Given the server's state and the round, returns what changes: without "w" if the model stays."""


@dataclass(frozen=True)
class Star(Wrapper):
    """The clients train from the server's model, and the server screens what they send back.

    The server's `strategy` gets the screened model in the place of each client's. Without one,
    that model becomes the server's. Under `dgd` nothing is screened, and the default is the mean.
    """

    algorithm: Algorithm
    """What `on_star` has returned."""
    server: int
    judge: Defence | None = None
    strategy: ServerStrategy | None = None
    sample: Callable[[], Sample | None] | None = None
    """Returns the strategy's last random sample. Without it, those asked were drawn from all."""
    descends_from_own = False

    def exchanges(self, round: int) -> int:
        return 2

    def start(self, w: Vector, turn: StepContext) -> State:
        memory = self.judge.start(turn.objective.layout, turn.degree) if self.judge else {}
        return self.algorithm.start(w, turn) | memory

    def send(self, state: State, turn: StepContext) -> Vector:
        return state["w"]

    def boosted(self, state: State, turn: StepContext, boost: float) -> State:
        return {} if turn.node == self.server else Algorithm.boosted(self, state, turn, boost)

    def step(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        if turn.node == self.server:
            return self._serve(state, inbox, turn)
        return self.train(state, inbox.neighbours[0][0], turn) if len(inbox) else {}

    def step_all(self, steps: Sequence[StepArguments]) -> list[State]:
        clients = [(turn, inbox) for _, inbox, turn in steps if turn.node != self.server]
        precompute_gradients([(turn, inbox.neighbours[0][0]) for turn, inbox in clients if inbox])
        return super().step_all(steps)

    @cached_property
    def screening(self) -> Screening:
        """It orders the clients as `Screened` does, which cannot know their numbers.

        On a built-in task, BRIDGE's trimmed mean and Krum take them by number instead, so that
        their runs repeat to the bit across releases. To the median no order matters.
        """
        screening = Screening(defence := self.algorithm.defence, self.judge)
        by_number = type(screening.rule) in (TrimmedMean, Krum, Median) and not self.strategy
        is_kept = not (defence and defence.screens) or (
            by_number and isinstance(defence, RuleDefence)
        )
        return replace(screening, by_content=not is_kept)

    def _serve(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        defence, round = self.algorithm.defence, turn.clock.round
        replies = replace(inbox, weights=np.ones(len(inbox))) if defence else inbox
        layout, trusted = turn.objective.layout, turn.objective.trusted
        drawn = Sample(inbox.asked, turn.degree, round + 1, turn.rounds)
        screening = self.screening.on(self.sample() if self.sample else drawn)
        outcome = screening.screen(state, replies, round + 1, layout, trusted)
        model, changes, heard, _ = outcome
        if not defence and len(heard):  # the algorithm needs a model of its own to judge by
            changes |= step_without_training(self.algorithm, state, heard, turn)
            # One that accepts only what is near that model may have accepted nothing.
            stepped = changes.pop("w")
            model = None if heard.unscreened or (stepped == state["w"]).all() else [stepped]
        if self.strategy:
            changes |= self.strategy(state, round, outcome._replace(model=model))
        elif model:
            changes["w"] = model[0]
        inbox.unscreened = "w" not in changes
        return changes


def server_screening(algorithm: Algorithm) -> Screening:
    """Return what says how many clients a server must draw, as its method `enough` does."""
    on_star = algorithm.on_star()
    return Screening(on_star.defence, min_vectors=on_star.min_neighbours)


def server_rule(algorithm: Algorithm) -> Rule | None:
    """Return the rule that a server screens by, where the algorithm is one."""
    defence = algorithm.on_star().defence
    return defence.rule if isinstance(defence, RuleDefence) else None


def screens(algorithm: Algorithm) -> bool:
    """Say whether an algorithm does more against attackers than take the mean."""
    defence = algorithm.on_star().defence
    return not defence or defence.screens
