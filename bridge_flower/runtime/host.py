"""The node step. Every engine and overlay runs its nodes through this one class."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from bridge_flower.algorithms.base import Algorithm, StepArguments, StepContext, checked_parameters
from bridge_flower.algorithms.consensus import step_without_training
from bridge_flower.algorithms.objective import Objective
from bridge_flower.algorithms.optimiser import Optimiser
from bridge_flower.algorithms.training import Training
from bridge_flower.attacks.adversary import NOTE, Adversary, MaliciousUpdates, Victim
from bridge_flower.attacks.base import Packet, Query
from bridge_flower.common import Clock, Purpose, State, Vector
from bridge_flower.common.gpu import download, typed_as, upload
from bridge_flower.defences.detector import Detector
from bridge_flower.defences.inbox import Inbox, share_distances
from bridge_flower.rules.trimmed_mean import TrimmedMean
from bridge_flower.runtime.compression import Codec
from bridge_flower.runtime.mail import Mail
from bridge_flower.runtime.network import Links, Network
from bridge_flower.runtime.snapshot import Snapshot
from bridge_flower.topology.graph import Neighbourhood

Key = TypeVar("Key")

_HELD = "compression.held"
"""The copy of a node's vector that its neighbours hold."""
_BYTES_AT_ONCE = 2**25
"""Nodes with so much in parameters are screened in one call. It bounds the results held."""
_INBOXES_AT_ONCE = 64
"""On a sparse graph. More would live long enough to set off full garbage collections."""


@dataclass(frozen=True)
class Participants:
    """Who takes part in one exchange. None stands for everyone."""

    steppers: Collection[int] | None = None
    """The nodes that receive and step. The others stay as they are."""
    senders: Collection[int] | None = None
    """The nodes that are listened to."""


_EVERYONE = Participants()


@dataclass
class Host:
    """One or more nodes in one process. Only `states` and the fields after it change."""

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
    gpu: Any = None
    """The torch device that holds the nodes' vectors, if they are not NumPy's."""
    participants: Callable[[Mapping[int, State], Clock], Participants] | None = None
    """Is given the nodes' states before each exchange. By default every node takes part."""
    attackers_gradient: Callable[[Query], Vector] | None = None
    """Answers the white-box attacks."""
    codec: Codec | None = None
    on_device: bool = False
    """If so, its links do the coding. Otherwise a packet is what the receivers would restore."""
    completed: Callable[[State], State] = dict
    """Adds to a new or a stored state what the task keeps there, and may refuse a stored one."""
    states: dict[int, State] = field(default_factory=dict)
    notes: dict[int, State] = field(default_factory=dict)
    """What the adversary remembers of each node. No algorithm may see it."""
    clock: Clock = field(default_factory=Clock)
    tally: Counter[str] = field(default_factory=Counter)
    _early: dict[tuple[int, int], Objective] = field(default_factory=dict, repr=False)
    """The objectives of `work_ahead`, by node and round, until the next step."""

    @np.errstate(all="ignore")
    def start(self, node: int, w: Vector) -> None:
        context, w = self._context(node, Clock(self.clock.round)), upload(w, self.gpu)
        context.objective._start_from(state := self.completed({}))
        state |= self.optimiser.start(w) | self.algorithm.start(w, context)
        if self.detector:
            state |= self.detector.start(context.degree)
        if self.network:
            state |= self.network.start(self.algorithm.send(state, context))
        if self._codes:
            state[_HELD] = _held(None, self.algorithm.send(state, context))
        self.states[node], self.notes[node] = state, self.adversary.blank_notes(w)

    def adopt(self, remote: Mapping[int, Packet], b: int) -> bool:
        """Restart a lone node from the trimmed mean of its neighbours' models, if enough came."""
        [(node, earlier)] = self.states.items()
        size, like = len(earlier["w"]), self.like()
        # A packet holds the parameters first.
        models = [packet.ravel()[:size] for packet in Mail(remote, like).valid.values()]
        if len(models) < 2 * b + 1 or like.size < size:
            return False
        self.start(node, TrimmedMean(b).aggregate(models))
        opinions = {name: kept for name, kept in earlier.items() if name.startswith("detector.")}
        self.states[node] = earlier | self.states[node] | opinions
        return True

    def send(self) -> dict[int, Packet]:
        """Return what each node sends in the coming exchange."""
        return self._packets({node: self.vector(node) for node in self.states})

    @np.errstate(all="ignore")
    def work_ahead(self) -> None:
        """Take the gradients that need no packet, as a device does while its packets travel."""
        if not self.algorithm._descends_from_own or self.optimiser.from_screened:
            return
        round = self.clock.round
        learners = [node for node in self.states if self.adversary.learns(node, round)]
        self._early = {(node, round): self.objective(node, round) for node in learners}
        for (node, _), objective in self._early.items():
            objective._start_from(self.states[node])
            objective._take_gradient_early(self.states[node]["w"])

    # A run that overflows is reported once, as diverged, and not by every operation.
    @np.errstate(all="ignore")
    def step(self, remote: Mapping[int, Packet]) -> None:
        """Complete one exchange, given the packets of the neighbours on other hosts.

        Many nodes' inboxes are made first. The algorithm may then screen them in one call, as
        `algorithms/bridge.py` does, before each node takes its own step.
        """
        coming, sent = self._prepare(remote)
        at_once = len(self.states) if self._is_dense else _INBOXES_AT_ONCE
        while steps := _with_shared_distances(islice(coming, at_once)):
            while group := {n: steps.pop(n) for n in list(islice(steps, self._nodes_at_once))}:
                self.algorithm._precompute(list(group.values()))
                for node, arguments in group.items():
                    self._step(node, *arguments)
        self._early = {}
        for node, packet in sent.items() if self._codes else ():
            self.states[node] = self.states[node] | {_HELD: _held(packet, self.states[node][_HELD])}
        self.clock = self.algorithm.after(self.clock)

    def prepare_steps(self, remote: Mapping[int, Packet]) -> dict[int, StepArguments]:
        """Return the arguments of each learning node's step. Only `tally` and `notes` change."""
        return _with_shared_distances(self._prepare(remote)[0])

    @np.errstate(all="ignore")
    def vector(self, node: int) -> Vector:
        """Return what the algorithm has a node send in the coming exchange."""
        return self._vector(node, self._context(node, self.clock))

    def like(self) -> Vector:
        """Return the packet that the first node would send if it were honest."""
        node = next(iter(self.states))
        return download(self._with_history(node, self.vector(node)))

    def snapshot(self) -> Snapshot:
        states = {
            node: _downloaded(state) | self.notes[node] for node, state in self.states.items()
        }
        return Snapshot(states, self.clock, self.tally.copy())

    def restore(self, snapshot: Snapshot) -> None:
        saved = {node: self.completed(snapshot.states[node]) for node in self.neighbourhoods}
        self.notes = {
            node: {name: state.pop(name) for name in list(state) if name.startswith(NOTE)}
            for node, state in saved.items()
        }
        self.states = {node: self._uploaded(state) for node, state in saved.items()}
        self.clock, self.tally = snapshot.clock, snapshot.tally.copy()

    @property
    def _nodes_at_once(self) -> int:
        return max(1, _BYTES_AT_ONCE // max(1, next(iter(self.states.values()))["w"].nbytes))

    @property
    def _is_dense(self) -> bool:
        """Whether most pairs of vectors meet in some inbox, so that all should share distances."""
        return (
            sum(len(n.senders) ** 2 for n in self.neighbourhoods.values()) >= len(self.states) ** 2
        )

    @property
    def _codes(self) -> bool:
        return bool(self.codec) and not self.on_device

    def _prepare(
        self, remote: Mapping[int, Packet]
    ) -> tuple[Iterator[tuple[int, StepArguments]], dict[int, Packet]]:
        """Return the nodes' steps, each made when it is asked for, and what they have sent."""
        present = self.participants(self.states, self.clock) if self.participants else _EVERYONE
        vectors = {n: self._vector(n, self._context(n, self.clock)) for n in self.states}
        like = self._with_history(*next(iter(vectors.items())))
        sent = self._packets(vectors)
        mail = Mail({**remote, **sent}, like)
        steps = (
            (node, self._step_arguments(node, own, mail, present.senders))
            for node, own in vectors.items()
            if self.adversary.learns(node, self.clock.round)
            and (present.steppers is None or node in present.steppers)
        )
        return steps, sent

    def _step_arguments(
        self, node: int, own: Vector, mail: Mail, senders: Collection[int] | None
    ) -> StepArguments:
        context = self._context(node, self.clock)
        network, neighbourhood = self.network, self.neighbourhoods[node]
        links = network.links(node, self.clock) if network else Links.all_of(neighbourhood)
        if senders is not None:
            links = links.among(senders)
        malicious = self._malicious_updates(node, own, mail, links, context)
        inbox = mail.inbox(node, own, links, malicious)
        if self._is_tallied(node):
            self.tally["bytes_sent"] += self._bytes_of(own) * links.listeners
            self.tally["dropped"] += len(inbox.rejected)
            self.tally["missing"] += (
                len(links.positions) + links.lost - len(inbox) - len(inbox.rejected)
            )
        state, inbox = self._detect(self.states[node], inbox, context)
        return state, inbox, context

    def _malicious_updates(
        self, node: int, own: Vector, mail: Mail, links: Links, context: StepContext
    ) -> MaliciousUpdates:
        """An attack sees arrays, even where the nodes are on a GPU."""
        if not (self.adversary.acts_at_receivers and self.algorithm.communicates):
            return {}
        state = self.states[node]

        def outcome(malicious: MaliciousUpdates) -> Vector:
            context.objective._keep_gradient(state["w"])
            inbox = mail.inbox(node, own, links, malicious)
            stepped = self._advance(*self._detect(state, inbox, context), context)
            following = self._context(node, self.algorithm.after(self.clock))
            return download(self.algorithm.send(stepped, following))

        def screened(malicious: MaliciousUpdates) -> Vector:
            detected = self._detect(state, mail.inbox(node, own, links, malicious), context)
            return (state | step_without_training(self.algorithm, *detected, context))["w"]

        def before_step() -> Vector:
            undone = state | self.algorithm._before_step(state, context)
            return download(self.algorithm.send(undone, context))

        victim = Victim(
            node,
            _downloaded(state),
            download(own),
            links.senders.tolist(),
            lambda: mail.received(links),
            outcome,
            context.objective._shapes,
            self.attackers_gradient,
            screened if isinstance(context.objective, Training) else None,
            self.notes[node],
            before_step,
        )
        return self.adversary.malicious_updates(victim, self.clock)

    def _step(self, node: int, state: State, inbox: Inbox, context: StepContext) -> None:
        stepped = self._advance(state, inbox, context)
        if self.network:
            stepped |= self.network.remember(state, inbox.own[0][0])
        self.states[node] = stepped
        if self._is_tallied(node):
            self.tally["unscreened"] += inbox.unscreened

    def _detect(self, state: State, inbox: Inbox, context: StepContext) -> tuple[State, Inbox]:
        if not self.detector:
            return state, inbox
        changes, inbox = self.detector.score(state, inbox, self.clock, context.objective._shapes)
        return state | changes if self.algorithm._is_scored(self.clock) else state, inbox

    def _advance(self, state: State, inbox: Inbox, context: StepContext) -> State:
        """Return a node's next state. Nothing is changed."""
        context.objective._start_from(state)
        stepped = state | self.algorithm.step(state, inbox, context)
        stepped |= context.objective._state_changes()
        stepped["w"] = checked_parameters(stepped["w"], state["w"], self.algorithm)
        return stepped

    def _bytes_of(self, vector: Vector) -> int:
        if self.codec and self.clock != Clock():  # the first goes whole
            return self.codec.size(math.prod(vector.shape))
        return int(vector.nbytes)

    def _is_tallied(self, node: int) -> bool:
        return self.algorithm.communicates and node not in self.adversary.faulty

    def _uploaded(self, state: State) -> State:
        """The detector's few scores for each neighbour stay with NumPy."""
        return {
            k: v if k.startswith("detector.") else upload(v, self.gpu) for k, v in state.items()
        }

    def _context(self, node: int, clock: Clock) -> StepContext:
        round, degree = clock.round, len(self.neighbourhoods[node].senders)
        key = self.seed, Purpose.ALGORITHM, node, round, clock.exchange
        objective = self._early.get((node, round)) or self.objective(node, round)
        objective._start_from(self.states.get(node, {}))
        return StepContext(
            clock, self.rounds, self.rate(round), objective, self.optimiser, degree, key
        )

    def _vector(self, node: int, context: StepContext) -> Vector:
        state = self.states[node]
        if boost := self.adversary.boost(node, context.clock.round):
            state = state | self.algorithm._boosted(state, context, boost)
        return typed_as(self.algorithm.send(state, context), state["w"])

    def _with_history(self, node: int, vector: Vector) -> Vector:
        """Where delay is simulated, a packet also holds the node's earlier vectors."""
        return self.network.packet(self.states[node], vector) if self.network else vector

    def _packets(self, vectors: Mapping[int, Vector]) -> dict[int, Packet]:
        if not self.algorithm.communicates:
            return {}
        return {node: self._packet(node, vector) for node, vector in vectors.items()}

    def _packet(self, node: int, vector: Vector) -> Packet:
        packet = self.adversary.packet(node, self._with_history(node, vector), self.clock)
        if not self.codec or self.on_device:
            return packet
        held = download(self.states[node][_HELD])
        return self.codec.restored(self.codec.compressed(download(packet), held), held)


def _with_shared_distances(made: Iterable[tuple[int, StepArguments]]) -> dict[int, StepArguments]:
    if len(steps := dict(made)) > 1:
        share_distances([inbox for _, inbox, _ in steps.values()])
    return steps


def _held(packet: Packet, like: Vector) -> Vector:
    """A state's arrays keep their form, so NaN stands for a packet that no code can start from."""
    like = download(like)
    if isinstance(packet, np.ndarray) and (packet.shape, packet.dtype) == (like.shape, like.dtype):
        return packet
    return np.full_like(like, np.nan)


def _downloaded(vectors: Mapping[Key, Vector]) -> dict[Key, Vector]:
    return {key: download(vector) for key, vector in vectors.items()}
