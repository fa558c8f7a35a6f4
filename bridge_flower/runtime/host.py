"""The node step. Every engine and overlay runs its nodes through this one class."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from bridge_flower.algorithms.base import Algorithm, Clock, Turn, shaped
from bridge_flower.algorithms.detector import Detector
from bridge_flower.algorithms.inbox import Inbox
from bridge_flower.algorithms.objective import Objective
from bridge_flower.algorithms.optimiser import Optimiser, State
from bridge_flower.attacks.adversary import Adversary, Lies, Victim
from bridge_flower.attacks.base import Packet
from bridge_flower.common import Purpose, Vector
from bridge_flower.runtime.mail import Mail
from bridge_flower.runtime.network import Links, Network
from bridge_flower.runtime.snapshot import Snapshot
from bridge_flower.topology.graph import Neighbourhood


@dataclass
class Host:
    """One or more nodes in one process. `states`, `clock` and `tally` are all that changes."""

    algorithm: Algorithm
    neighbourhoods: Mapping[int, Neighbourhood]
    objective: Callable[[int, int], Objective]
    """Gives a node's loss in a round."""
    rate: Callable[[int], float]
    rounds: int = 1
    seed: int = 0
    optimiser: Optimiser = field(default_factory=Optimiser)
    adversary: Adversary = field(default_factory=Adversary)
    detector: Detector | None = None
    network: Network | None = None
    states: dict[int, State] = field(default_factory=dict)
    clock: Clock = field(default_factory=Clock)
    tally: Counter[str] = field(default_factory=Counter)

    @np.errstate(all="ignore")
    def start(self, node: int, w: Vector) -> None:
        turn = self._turn(node, Clock())
        state = self.optimiser.start(w) | self.algorithm.start(w, turn)
        if self.detector:
            state |= self.detector.start(turn.degree)
        if self.network:
            state |= self.network.start(self.algorithm.send(state, turn))
        self.states[node] = state

    def send(self) -> dict[int, Packet]:
        """Return what each node sends in the coming exchange."""
        return self._packets({node: self.vector(node) for node in self.states})

    # A run that overflows is reported once, as diverged, and not by every operation.
    @np.errstate(all="ignore")
    def step(self, remote: Mapping[int, Packet]) -> None:
        """Complete one exchange, given the packets of the neighbours on other hosts."""
        turns = {node: self._turn(node, self.clock) for node in self.states}
        vectors = {node: self._vector(node, turn) for node, turn in turns.items()}
        like = self._wrapped(*next(iter(vectors.items())))
        mail = Mail({**remote, **self._packets(vectors)}, like)
        for node, own in vectors.items():
            if self.adversary.learns(node, self.clock.round):
                self._step(node, own, mail, turns[node])
        self.clock = self.algorithm.after(self.clock)

    @np.errstate(all="ignore")
    def vector(self, node: int) -> Vector:
        """Return what the algorithm has a node send in the coming exchange."""
        return self._vector(node, self._turn(node, self.clock))

    def like(self) -> Vector:
        """Return an array of the shape and type of a well-formed packet."""
        node = next(iter(self.states))
        return self._wrapped(node, self.vector(node))

    def snapshot(self) -> Snapshot:
        return Snapshot(dict(self.states), self.clock, self.tally.copy())

    def restore(self, snapshot: Snapshot) -> None:
        self.states = {node: snapshot.states[node] for node in self.neighbourhoods}
        self.clock, self.tally = snapshot.clock, snapshot.tally.copy()

    def honest_models(self) -> dict[int, Vector]:
        faulty = self.adversary.faulty
        return {node: state["w"] for node, state in self.states.items() if node not in faulty}

    def _step(self, node: int, own: Vector, mail: Mail, turn: Turn) -> None:
        state, network, neighbourhood = self.states[node], self.network, self.neighbourhoods[node]
        links = network.links(node, self.clock) if network else Links.all_of(neighbourhood)

        def outcome(lies: Lies) -> Vector:
            later, _ = self._advance(state, mail.inbox(own, links, lies), turn)
            return self.algorithm.send(later, self._turn(node, self.algorithm.after(self.clock)))

        lies = Lies()
        if self.adversary.tailors and self.algorithm.communicates:
            senders = links.senders.tolist()
            victim = Victim(node, state, own, senders, lambda: mail.heard(links), outcome)
            lies = self.adversary.tailor(victim, self.clock)
        inbox = mail.inbox(own, links, lies)
        later, starved = self._advance(state, inbox, turn)
        self.states[node] = later | network.remember(state, own) if network else later
        if self.algorithm.communicates and node not in self.adversary.faulty:
            self.tally["bytes_sent"] += own.nbytes * links.listeners
            self.tally["dropped"] += len(inbox.rejected)
            self.tally["missing"] += (
                len(links.seats) + links.lost - len(inbox) - len(inbox.rejected)
            )
            self.tally["unscreened"] += starved

    def _advance(self, state: State, inbox: Inbox, turn: Turn) -> tuple[State, bool]:
        """Return a node's next state, and whether it heard too few. Nothing is changed."""
        if self.detector:
            changes, inbox = self.detector.watch(state, inbox, turn.clock)
            state = state | changes
        later = state | self.algorithm.step(state, inbox, turn)
        later["w"] = shaped(later["w"], state["w"], self.algorithm)
        return later, inbox.starved

    def _turn(self, node: int, clock: Clock) -> Turn:
        round, degree = clock.round, len(self.neighbourhoods[node].senders)
        key = self.seed, Purpose.ALGORITHM, node, round, clock.exchange
        objective = self.objective(node, round)
        return Turn(clock, self.rounds, self.rate(round), objective, self.optimiser, degree, key)

    def _vector(self, node: int, turn: Turn) -> Vector:
        state = self.states[node]
        if boost := self.adversary.boost(node, turn.clock.round):
            w = state["w"]
            state = state | {"w": w - boost * turn.rate * turn.objective.gradient(w)}
        return self.algorithm.send(state, turn).astype(state["w"].dtype, copy=False)

    def _wrapped(self, node: int, vector: Vector) -> Vector:
        return self.network.packet(self.states[node], vector) if self.network else vector

    def _packets(self, vectors: Mapping[int, Vector]) -> dict[int, Packet]:
        if not self.algorithm.communicates:
            return {}
        return {
            node: self.adversary.packet(node, self._wrapped(node, vector), self.clock)
            for node, vector in vectors.items()
        }
