"""The channel of a real device: packets are checked, and put into the nodes' inboxes."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

from bridge_flower.algorithms.base import StepArguments, StepContext
from bridge_flower.common import Clock, Packet, Participants, State, Vector
from bridge_flower.defences.inbox import Inbox
from bridge_flower.runtime.channels.compression import Codec
from bridge_flower.runtime.channels.mail import Links, Mail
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
    """It changes no packet. `SimulatedChannel` adds attacks, faults and coding."""

    participants: Callable[[Mapping[int, State], Clock], Participants] | None = None
    """Is given the nodes' states before each exchange. By default every node takes part."""
    codec: Codec | None = None
    """What the links code packets with, which decides how many bytes are counted."""
    noted: ClassVar[tuple[str, ...]] = ()
    """How the names of its notes begin."""

    def start(self, nodes: Nodes, node: int) -> State:
        """Return what the channel notes of a new node. No algorithm sees that."""
        return {}

    def learns(self, node: int, round: int) -> bool:
        """Say whether a node follows the algorithm."""
        return True

    def is_honest(self, node: int) -> bool:
        return True

    def vector(self, nodes: Nodes, node: int) -> Vector:
        """Return what the algorithm has a node send in the coming exchange."""
        return nodes.stepper.send(nodes.states[node], nodes.context(node))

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
        mail = self._mail(nodes, vectors, remote)
        for node, own in vectors.items():
            if self.learns(node, round) and (present.steppers is None or node in present.steppers):
                links, context = self._links(nodes, node), nodes.context(node)
                links = links if present.senders is None else links.among(present.senders)
                inbox = self._inbox(nodes, context, own, mail, links)
                if nodes.stepper.algorithm.communicates and self.is_honest(node):
                    self._count(nodes, own, links, inbox)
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

    def _count(self, nodes: Nodes, own: Vector, links: Links, inbox: Inbox) -> None:
        codec = self.codec if nodes.clock != Clock() else None  # the first vector goes whole
        size = codec.size(math.prod(own.shape)) if codec else int(own.nbytes)
        tally, dropped = nodes.tally, len(inbox.rejected)
        tally["bytes_sent"] += size * links.listeners
        tally["dropped"] += dropped
        tally["missing"] += len(links.positions) + links.lost - len(inbox) - dropped
