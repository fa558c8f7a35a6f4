"""The channel of a real device: packets are checked, and put into the nodes' inboxes."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

from bridge_flower.algorithms.base import StepArguments, StepContext
from bridge_flower.common import Clock, Packet, Participants, State, Vector
from bridge_flower.common.gpu import beside, download
from bridge_flower.defences.inbox import Inbox
from bridge_flower.runtime.channels.compression import Codec
from bridge_flower.runtime.channels.mail import Links, Mail
from bridge_flower.runtime.channels.sparse import NOTES, Change, Sparsifier
from bridge_flower.runtime.stepper import Stepper
from bridge_flower.topology.graph import Neighbourhood


class Nodes(Protocol):
    """What a channel sees of a `Host`. It may change only `notes` and `tally`."""

    stepper: Stepper
    neighbourhoods: Mapping[int, Neighbourhood]
    states: dict[int, State]
    notes: dict[int, State]
    clock: Clock
    tally: Counter[str]

    def context(self, node: int, clock: Clock | None = None) -> StepContext: ...


@dataclass(frozen=True)
class Channel:
    """It harms no packet. `SimulatedChannel` adds attacks, faults and the links' coding."""

    participants: Callable[[Mapping[int, State], Clock], Participants] | None = None
    """Is given the nodes' states before each exchange. By default every node takes part."""
    codec: Codec | None = None
    """What the links code packets with, which decides how many bytes are counted."""
    sparse: Sparsifier | None = None
    """If it is given, a node's public copy stands for its vector, even in its own inbox."""
    noted: ClassVar[tuple[str, ...]] = (NOTES,)
    """How the names of its notes begin."""

    def start(self, nodes: Nodes, node: int) -> State:
        """Return what the channel notes of a new node. No algorithm sees that."""
        if not self.sparse:
            return {}
        return self.sparse.start(
            *map(download, (nodes.states[node]["w"], self.vector(nodes, node)))
        )

    def learns(self, node: int, round: int) -> bool:
        """Say whether a node follows the algorithm."""
        return True

    def is_honest(self, node: int) -> bool:
        return True

    def vector(self, nodes: Nodes, node: int) -> Vector:
        """Return what the algorithm has a node send in the coming exchange."""
        return nodes.stepper.send(nodes.states[node], nodes.context(node))

    def changes(self, nodes: Nodes) -> dict[int, Change]:
        """Return how the nodes' public copies change in the coming exchange."""
        return {
            node: self.sparse.change(node, nodes.notes[node], download(self.vector(nodes, node)))
            for node in nodes.states
            if self.sparse and self.learns(node, nodes.clock.round)
        }

    def send(self, nodes: Nodes) -> dict[int, Packet]:
        vectors = {node: self.vector(nodes, node) for node in nodes.states}
        return self.packets(nodes, _public(vectors, self.changes(nodes)))

    def wrapped(self, nodes: Nodes, node: int, vector: Vector) -> Vector:
        """Return the packet in which an honest node's vector travels."""
        return vector

    def packets(self, nodes: Nodes, vectors: Mapping[int, Vector]) -> dict[int, Packet]:
        return dict(vectors) if nodes.stepper.algorithm.communicates else {}

    def deliver(self, nodes: Nodes, remote: Mapping[int, Packet]) -> Iterator[StepArguments]:
        """Yield the arguments of each node's step, given the packets from other hosts."""
        choose, round = self.participants, nodes.clock.round
        present = choose(nodes.states, nodes.clock) if choose else Participants()
        vectors = {node: self.vector(nodes, node) for node in nodes.states if node in present}
        if not vectors:
            return
        changes = {
            node: self.sparse.sent(node, nodes.notes[node], download(vector))
            for node, vector in vectors.items()
            if self.sparse and self.learns(node, round)
        }
        mail = self._mail(nodes, vectors := _public(vectors, changes), remote)
        for node, own in vectors.items():
            if self.learns(node, round) and (present.steppers is None or node in present.steppers):
                links, context = self._links(nodes, node), nodes.context(node)
                links = links if present.senders is None else links.among(present.senders)
                inbox = self._inbox(nodes, context, own, mail, links)
                if nodes.stepper.algorithm.communicates and self.is_honest(node):
                    nodes.tally["bytes_sent"] += self._bytes(nodes, node, own, links, changes)
                    _count(nodes.tally, links, inbox)
                yield nodes.states[node], inbox, context

    def _mail(
        self, nodes: Nodes, vectors: Mapping[int, Vector], remote: Mapping[int, Packet]
    ) -> Mail:
        return Mail({**remote, **self.packets(nodes, vectors)}, next(iter(vectors.values())))

    def _links(self, nodes: Nodes, node: int) -> Links:
        return Links.all_of(nodes.neighbourhoods[node])

    def _inbox(
        self, nodes: Nodes, context: StepContext, own: Vector, mail: Mail, links: Links
    ) -> Inbox:
        return mail.inbox(context.node, own, links)

    def _bytes(
        self, nodes: Nodes, node: int, own: Vector, links: Links, changes: Mapping[int, Change]
    ) -> int:
        if node in changes:  # a neighbour whose edge is down fetches the code later
            return changes[node].size * nodes.neighbourhoods[node].listeners
        codec = self.codec if nodes.clock != Clock() else None  # the first vector goes whole
        return (codec.size(math.prod(own.shape)) if codec else int(own.nbytes)) * links.listeners


def _public(vectors: dict[int, Vector], changes: Mapping[int, Change]) -> dict[int, Vector]:
    return vectors | {node: beside(change.copy, vectors[node]) for node, change in changes.items()}


def _count(tally: Counter[str], links: Links, inbox: Inbox) -> None:
    tally["dropped"] += (dropped := len(inbox.rejected))
    tally["missing"] += len(links.positions) + links.lost - len(inbox) - dropped
