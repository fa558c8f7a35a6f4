"""The node step. Every engine and overlay runs its nodes through this one class."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bridge_flower.algorithms.base import Algorithm, Clock, Inbox, Objective, State, Turn
from bridge_flower.attacks.adversary import Adversary
from bridge_flower.attacks.base import Packet
from bridge_flower.common import Vector
from bridge_flower.runtime.mail import Mail
from bridge_flower.topology.graph import Neighbourhood

TALLIES = ("bytes_sent", "dropped", "missing", "unscreened")
"""What a host counts, over its honest nodes."""


@dataclass(frozen=True)
class Snapshot:
    """All that some nodes need to go on from where they are."""

    states: dict[int, State]
    clock: Clock
    tally: Counter[str]

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return it as named arrays, for a file or a message."""
        states = list(self.states.values())
        return {
            "nodes": np.array(list(self.states)),
            "clock": np.array([self.clock.round, self.clock.exchange]),
            **{f"tally.{name}": np.array(self.tally[name]) for name in TALLIES},
            **{f"state.{name}": np.stack([state[name] for state in states]) for name in states[0]},
        }

    @classmethod
    def of(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        stacked = {k.removeprefix("state."): v for k, v in arrays.items() if k.startswith("state.")}
        states = {
            node: {name: matrix[row, ...] for name, matrix in stacked.items()}
            for row, node in enumerate(arrays["nodes"].tolist())
        }
        tally = Counter({name: arrays[f"tally.{name}"].item() for name in TALLIES})
        return cls(states, Clock(*arrays["clock"].tolist()), tally)


@dataclass
class Host:
    """One or more nodes in one process. `states`, `clock` and `tally` are all that changes."""

    algorithm: Algorithm
    neighbourhoods: Mapping[int, Neighbourhood]
    objective: Callable[[int, int], Objective]
    """Gives a node's loss in a round."""
    rate: Callable[[int], float]
    states: dict[int, State]
    adversary: Adversary = field(default_factory=Adversary)
    clock: Clock = field(default_factory=Clock)
    tally: Counter[str] = field(default_factory=Counter)

    def send(self) -> dict[int, Packet]:
        """Return what each node sends in the coming exchange."""
        return self._packets(self._vectors())

    def step(self, remote: Mapping[int, Packet]) -> None:
        """Complete one exchange, given the packets of the neighbours on other hosts."""
        vectors = self._vectors()
        mail = Mail({**remote, **self._packets(vectors)}, like=next(iter(vectors.values())))
        rate = self.rate(self.clock.round)
        # A run that overflows is reported once, as diverged, and not by every operation.
        with np.errstate(all="ignore"):
            for node, own in vectors.items():
                if self.adversary.lies(node):
                    continue
                inbox = self._inbox(node, own, mail)
                turn = Turn(self.clock, rate, self.objective(node, self.clock.round))
                self.states[node] = self.algorithm.step(self.states[node], inbox, turn)
                self._count(node, own, inbox)
        self.clock = self.algorithm.after(self.clock)

    def snapshot(self) -> Snapshot:
        return Snapshot(dict(self.states), self.clock, self.tally.copy())

    def restore(self, snapshot: Snapshot) -> None:
        self.states = {node: snapshot.states[node] for node in self.states}
        self.clock, self.tally = snapshot.clock, snapshot.tally.copy()

    def honest_models(self) -> dict[int, Vector]:
        faulty = self.adversary.faulty
        return {node: state["w"] for node, state in self.states.items() if node not in faulty}

    def _vectors(self) -> dict[int, Vector]:
        return {node: self.algorithm.send(state, self.clock) for node, state in self.states.items()}

    def _packets(self, vectors: Mapping[int, Vector]) -> dict[int, Packet]:
        if not self.algorithm.communicates:
            return {}
        return {node: self.adversary.packet(node, own, self.clock) for node, own in vectors.items()}

    def _inbox(self, node: int, own: Vector, mail: Mail) -> Inbox:
        neighbourhood = self.neighbourhoods[node]
        senders = neighbourhood.senders
        if self.algorithm.communicates and (
            lies := self.adversary.tailor(node, own, senders, mail.valid, self.clock)
        ):
            mail = Mail({s: lies.get(s, mail.packets.get(s)) for s in senders.tolist()}, like=own)
        return mail.inbox(own, neighbourhood)

    def _count(self, node: int, own: Vector, inbox: Inbox) -> None:
        if node in self.adversary.faulty or not self.algorithm.communicates:
            return
        neighbourhood = self.neighbourhoods[node]
        self.tally["bytes_sent"] += own.nbytes * neighbourhood.listeners
        self.tally["dropped"] += inbox.dropped
        self.tally["missing"] += len(neighbourhood.senders) - len(inbox.senders) - inbox.dropped
        self.tally["unscreened"] += inbox.starved
