"""Exchanges without training, with which a run ends so that its nodes agree."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bridge_flower.algorithms.base import Algorithm, StepArguments, StepContext
from bridge_flower.algorithms.optimiser import Stay
from bridge_flower.algorithms.wrapper import Wrapper
from bridge_flower.common import Clock, State
from bridge_flower.defences.inbox import Inbox

APP_CONSENSUS_STEPS = 3
"""The default where a round holds many local steps, after which the nodes are far apart."""


@dataclass(frozen=True)
class EndingInConsensus(Wrapper):
    """An algorithm whose last round has `steps` more exchanges, in which nodes only screen."""

    algorithm: Algorithm
    rounds: int
    steps: int

    def exchanges(self, round: int) -> int:
        return self.algorithm.exchanges(round) + self.steps * (round == self.rounds - 1)

    def trains(self, clock: Clock) -> bool:
        return clock.exchange < self.algorithm.exchanges(clock.round)

    def step(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        if self.trains(turn.clock):
            return self.algorithm.step(state, inbox, turn)
        return step_without_training(self.algorithm, state, inbox, turn)

    def step_all(self, steps: Sequence[StepArguments]) -> list[State]:
        trains = self.trains(steps[0][2].clock)
        return self.algorithm.step_all(steps) if trains else super().step_all(steps)


def step_without_training(
    algorithm: Algorithm, state: State, inbox: Inbox, turn: StepContext
) -> State:
    """Take an algorithm's step, but stop at the vector from which it would have descended."""
    stay = Stay()
    return algorithm.step(state, inbox, replace(turn, optimiser=stay)) | stay.reached
