"""The channel of a simulation, on which packets are attacked, lost, delayed and coded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from bridge_flower.algorithms.base import StepContext
from bridge_flower.algorithms.consensus import step_without_training
from bridge_flower.algorithms.training import Training
from bridge_flower.attacks.adversary import NOTE, Adversary, MaliciousUpdates, Victim
from bridge_flower.attacks.base import Query
from bridge_flower.common import Packet, State, Vector
from bridge_flower.common.gpu import download
from bridge_flower.defences.inbox import Inbox
from bridge_flower.runtime.channels.base import Channel, Nodes
from bridge_flower.runtime.channels.mail import Links, Mail
from bridge_flower.runtime.channels.network import SENT, Network

_HELD = "compression.held"
"""The copy of a node's vector that its neighbours hold."""


@dataclass(frozen=True)
class SimulatedChannel(Channel):
    adversary: Adversary = field(default_factory=Adversary)
    network: Network | None = None
    attackers_gradient: Callable[[Query], Vector] | None = None
    """Answers the white-box attacks."""
    codes: bool = True
    """Whether a packet is what its receivers would restore. On a device, real links do that."""
    attackers_trigger: Callable[[Query], Vector] | None = None
    noted = (*Channel.noted, NOTE, SENT, _HELD)

    def start(self, nodes: Nodes, node: int) -> State:
        notes = super().start(nodes, node) | self.adversary.blank_notes(nodes.states[node]["w"])
        if self.network:
            notes |= self.network.start(super().vector(nodes, node))
        if self.codec and self.codes:
            notes[_HELD] = _held(None, super().vector(nodes, node))
        return notes

    def learns(self, node: int, round: int) -> bool:
        """A node that will behave again always learns, or it would come back with an old model."""
        return self.adversary.learns(node, round) or self.adversary.comes_back(node)

    def is_honest(self, node: int) -> bool:
        return node not in self.adversary.faulty

    def vector(self, nodes: Nodes, node: int) -> Vector:
        state, context = nodes.states[node], nodes.context(node)
        if boost := self.adversary.boost(node, nodes.clock.round):
            state = state | nodes.stepper.algorithm.boosted(state, context, boost)
        return nodes.stepper.send(state, context)

    def wrapped(self, nodes: Nodes, node: int, vector: Vector) -> Vector:
        """Where delay is simulated, a packet also holds the node's earlier vectors."""
        return self.network.packet(nodes.notes[node], vector) if self.network else vector

    def packets(self, nodes: Nodes, vectors: Mapping[int, Vector]) -> dict[int, Packet]:
        packets = super().packets(nodes, vectors)
        for node in packets:
            wrapped = self.wrapped(nodes, node, vectors[node])
            packets[node] = packet = self.adversary.packet(node, wrapped, nodes.clock)
            if self.codec and self.codes:
                held = nodes.notes[node][_HELD]
                packets[node] = self.codec.restored(
                    self.codec.compressed(download(packet), held), held
                )
        return packets

    def _mail(
        self, nodes: Nodes, vectors: Mapping[int, Vector], remote: Mapping[int, Packet]
    ) -> Mail:
        sent = self.packets(nodes, vectors)
        for node, packet in sent.items() if self.codec and self.codes else ():
            nodes.notes[node][_HELD] = _held(packet, nodes.notes[node][_HELD])
        return Mail({**remote, **sent}, self.wrapped(nodes, *next(iter(vectors.items()))))

    def _links(self, nodes: Nodes, node: int) -> Links:
        return (
            self.network.links(node, nodes.clock) if self.network else super()._links(nodes, node)
        )

    def _inbox(
        self, nodes: Nodes, context: StepContext, own: Vector, mail: Mail, links: Links
    ) -> Inbox:
        node, malicious = context.node, MaliciousUpdates()
        if self.adversary.acts_at_receivers and nodes.stepper.algorithm.communicates:
            victim = self._victim(nodes, context, own, mail, links)
            malicious = self.adversary.malicious_updates(victim, nodes.clock)
        if self.network:
            nodes.notes[node] |= self.network.remember(nodes.notes[node], own)
        return mail.inbox(node, own, links, malicious)

    def _victim(
        self, nodes: Nodes, context: StepContext, own: Vector, mail: Mail, links: Links
    ) -> Victim:
        """An attack sees arrays, even where the nodes are on a GPU. Its trials change nothing."""
        node, algorithm = context.node, nodes.stepper.algorithm
        state = nodes.states[node]

        def outcome(malicious: MaliciousUpdates) -> Vector:
            context.objective.keep_gradient(state["w"])
            inbox = mail.inbox(node, own, links, malicious)
            [stepped] = nodes.stepper.advance([(state, inbox, context)])
            return download(
                algorithm.send(stepped, nodes.context(node, algorithm.after(nodes.clock)))
            )

        def screened(malicious: MaliciousUpdates) -> Vector:
            inbox = mail.inbox(node, own, links, malicious)
            return download((state | step_without_training(algorithm, state, inbox, context))["w"])

        def before_step() -> Vector:
            return download(algorithm.send(state | algorithm.boosted(state, context, -1), context))

        return Victim(
            node,
            {name: download(array) for name, array in state.items()},
            download(own),
            links.senders.tolist(),
            lambda: mail.received(links),
            outcome,
            context.objective.layout.shapes,
            self.attackers_gradient,
            screened if isinstance(context.objective, Training) else None,
            nodes.notes[node],
            before_step,
            screened,
            dict(zip(links.senders.tolist(), links.positions.tolist(), strict=True)),
            (trusted := context.objective.trusted) and trusted.on_arrays(own),
            self.attackers_trigger,
        )


def _held(packet: Packet, like: Vector) -> Vector:
    """A note keeps its form, so NaN stands for a packet that no code can start from."""
    like = download(like)
    if isinstance(packet, np.ndarray) and (packet.shape, packet.dtype) == (like.shape, like.dtype):
        return packet
    return np.full_like(like, np.nan)
