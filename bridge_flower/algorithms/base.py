"""What an algorithm is, and what it may see.

A round is one or more exchanges. In each, every node sends one flat vector to its neighbours,
and then steps from what it received. An algorithm with auxiliary vectors sends them end to end
with its parameters, so they are validated and attacked like the rest. All that a node remembers
between exchanges is in its `State`, so a host can stop after any exchange and go on elsewhere.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.rules import Rule
from bridge_flower.rules.base import screen
from bridge_flower.rules.stack import Stack

State = dict[str, Vector]
"""A node's memory. `state["w"]` is its parameters. Its arrays are replaced, never written to."""


class Objective(Protocol):
    """A node's private loss, on the batch of one round. Every call sees the same batch."""

    def gradient(self, w: Vector) -> Vector: ...

    def loss(self, w: Vector) -> float: ...


@dataclass(frozen=True, slots=True, order=True)
class Clock:
    round: int = 0
    exchange: int = 0


@dataclass(frozen=True, slots=True)
class Turn:
    """One node's view of one exchange, apart from its inbox."""

    clock: Clock
    rate: float
    objective: Objective


@dataclass(slots=True)
class Inbox:
    """The well-formed, finite vectors that reached one node, ordered by sender."""

    own: Stack
    neighbours: Stack
    senders: Indices
    weights: Vector
    """The Metropolis weight of each sender."""
    dropped: int
    """How many more arrived, but malformed or not finite."""
    starved: bool = False
    """Set when there were too few to screen."""

    def screen(self, rule: Rule) -> Vector:
        """Apply a rule. A node that heard from too few neighbours keeps its own vector."""
        screened = screen(rule, self.own, self.neighbours, self.dropped)
        self.starved |= screened is None
        return (screened or self.own[0])[0]

    def mix(self) -> Vector:
        """Take the Metropolis average. The weight of a neighbour not heard stays with the node."""
        weights = np.append(self.weights, 1 - self.weights.sum())
        return (self.neighbours + self.own).weighted_sum(weights)[0]


class Algorithm(ABC):
    """What a node sends, and how it steps. It never learns which nodes are faulty."""

    communicates: ClassVar[bool] = True
    pools_data: ClassVar[bool] = False

    @property
    def min_neighbours(self) -> int:
        return int(self.communicates)

    def caution(self, neighbours: int) -> str | None:
        """Say why a node with this many neighbours, though enough, will do badly."""
        return None

    def exchanges(self, round: int) -> int:
        return 1

    def after(self, clock: Clock) -> Clock:
        if clock.exchange + 1 < self.exchanges(clock.round):
            return Clock(clock.round, clock.exchange + 1)
        return Clock(clock.round + 1)

    def start(self, w: Vector, objective: Objective) -> State:
        return {"w": w}

    def send(self, state: State, clock: Clock) -> Vector:
        return state["w"]

    @abstractmethod
    def step(self, state: State, inbox: Inbox, turn: Turn) -> State: ...
