"""Algorithms that run another one, and change a part of what it does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Self

from bridge_flower.algorithms.base import Algorithm, StepArguments, StepContext
from bridge_flower.common import State, Vector
from bridge_flower.defences.base import Defence
from bridge_flower.defences.inbox import Inbox

NOT_FORWARDED = frozenset(["after", "fitted", "step", "step_all"])
"""`after` and `step_all` follow from a wrapper's own `exchanges` and `step`."""


class Wrapper(Algorithm):
    """Every part of the interface that a subclass does not define is that of its `algorithm`."""

    algorithm: Algorithm

    def fitted(self, dimension: int) -> Self:
        return replace(self, algorithm=self.algorithm.fitted(dimension))  # type: ignore[type-var]


# By a loop, so that a part that is added to `Algorithm` cannot be forgotten here.
for _name in vars(Algorithm).keys() - NOT_FORWARDED:
    if not _name.startswith("_"):
        setattr(Wrapper, _name, property(attrgetter(f"algorithm.{_name}")))


@dataclass(frozen=True)
class Judged(Wrapper):
    """A defence, such as the detector, judges the senders before any algorithm hears them."""

    algorithm: Algorithm
    judge: Defence

    def start(self, w: Vector, turn: StepContext) -> State:
        return self.algorithm.start(w, turn) | self.judge.start(turn.objective.layout, turn.degree)

    def step(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        return self.step_all([(state, inbox, turn)])[0]

    def step_all(self, steps: Sequence[StepArguments]) -> list[State]:
        verdicts = self.judge.combine_all(
            [(state, box, turn.setting) for state, box, turn in steps]
        )
        heard = [
            (state, inbox.without(verdict.excluded), turn)
            for (state, inbox, turn), verdict in zip(steps, verdicts, strict=True)
        ]
        stepped = self.algorithm.step_all(heard)
        for (_, inbox, _), (_, rest, _) in zip(steps, heard, strict=True):
            inbox.unscreened = rest.unscreened
        # Without training the nodes come to agree, and the least difference would seem an attack.
        return [
            verdict.memory | own if turn.optimiser.trains else own
            for (_, _, turn), verdict, own in zip(steps, verdicts, stepped, strict=True)
        ]
