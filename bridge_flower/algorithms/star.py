"""Federated learning with a server, which is a node that has no data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bridge_flower.algorithms.base import (
    Algorithm,
    StepArguments,
    StepContext,
    precompute_gradients,
)
from bridge_flower.algorithms.consensus import step_without_training
from bridge_flower.algorithms.wrapper import Wrapper
from bridge_flower.common import Clock, State, Vector
from bridge_flower.defences.base import Chain, Combined, Defence, Setting
from bridge_flower.defences.inbox import Inbox
from bridge_flower.defences.memoryless import ByRule
from bridge_flower.rules import Rule

TO_CLIENTS, TO_SERVER = 0, 1
"""The two exchanges of a round."""

ServerStrategy = Callable[[State, int, Mapping[int, Vector]], State]
"""Makes the server's next state from its state, the round, and each client's model."""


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

    def _serve(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        defence, round = self.algorithm.defence, turn.clock.round
        # Keyed as the drop-in strategies key it, so that a simulation predicts them.
        setting = Setting(Clock(round), turn.objective.layout, [round + 1])
        replies = replace(inbox, own=inbox.own.take(np.empty(0, np.intp)))
        first = Chain(self.judge, defence) if self.judge and defence else self.judge or defence
        outcome = first.combine(state, replies, setting) if first else Combined(None, {})
        model, changes, heard = outcome.model, outcome.memory, inbox.without(outcome.excluded)
        if not defence and len(heard):  # the algorithm needs a model of its own to judge by
            changes |= step_without_training(self.algorithm, state, heard, turn)
            # One that accepts only what is near that model may have accepted nothing.
            is_stuck = heard.unscreened or (changes["w"] == state["w"]).all()
            model = None if is_stuck else [changes["w"]]
        if model is None:
            inbox.unscreened = True
            return changes
        changes["w"] = model[0]
        if not self.strategy:
            return changes
        models = {
            client: model[0] if not defence or defence.screens else heard.neighbours[row][0]
            for row, client in enumerate(heard.positions.tolist())
        }
        return changes | self.strategy(state, round, models)


def least_clients(algorithm: Algorithm) -> int:
    """Return how many clients a server needs for an algorithm."""
    defence = (on_star := algorithm.on_star()).defence
    return defence.min_vectors if defence else on_star.min_neighbours


def server_rule(algorithm: Algorithm) -> Rule | None:
    """Return the rule that a server screens by, where the algorithm is one."""
    defence = algorithm.on_star().defence
    return defence.rule if isinstance(defence, ByRule) else None


def screens(algorithm: Algorithm) -> bool:
    """Say whether an algorithm does more against attackers than take the mean."""
    defence = algorithm.on_star().defence
    return not defence or defence.screens
