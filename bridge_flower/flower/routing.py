"""Which SuperNode is which host of a run, and the messages that go to each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from flwr.app import Message, MessageType

from bridge_flower.flower.direct_setup import DirectHosts, set_up_direct
from bridge_flower.flower.grid import PendingMessages
from bridge_flower.flower.handshake import Handshake
from bridge_flower.flower.protocol import Failure, Routed
from bridge_flower.flower.records import P, read_reply, to_records
from bridge_flower.flower.relay import Relay
from bridge_flower.runtime.channels.compression import NONE
from bridge_flower.runtime.config.keys import Config
from bridge_flower.server.tally import log_dropped
from bridge_flower.topology.graph import Topology

WHOLE_RUN = 100 * 365 * 86400.0
"""The time to live of a message that holds many rounds. Flower's default is 12 hours."""


class Router:
    """The server only routes. The hosts screen and step."""

    def __init__(
        self, topology: Topology, placement: Sequence[Sequence[int]], node_ids: Sequence[int]
    ) -> None:
        self._topology, self.node_ids = topology, node_ids
        self.relay = Relay(topology, placement)
        self.pending = PendingMessages()
        self.direct: DirectHosts | None = None
        self.failures: list[str] = []
        """Why the last `good_replies` left some out."""

    def connect_directly(
        self, handshake: Handshake, config: Config, needed: int = 0, compression: str = NONE
    ) -> DirectHosts:
        """Give each SuperNode its place, and tell it where its neighbours listen.

        A device goes on without some neighbours for as long as it hears `needed` of them.
        `compression` is that of the links. The bundled app's simulated hosts do their own.
        """
        placement = self.relay.placement
        hosts = set_up_direct(handshake, self._topology, placement, config, needed, compression)
        self.direct, self.node_ids = hosts, hosts.node_ids
        return hosts

    def messages(
        self,
        requests: Mapping[int, Routed],
        message_type: str = MessageType.TRAIN,
        long: bool = False,
    ) -> list[Message]:
        """Return each host's request, with its direct setup or the packets that wait for it."""
        ttl, messages = WHOLE_RUN if self.direct or long else None, []
        packets = self.relay.deliver()
        for host, request in requests.items():
            setup = self.direct.setups[host] if self.direct else None
            content = to_records(replace(request, direct=setup, packets=packets[host]))
            messages.append(Message(content, self.node_ids[host], message_type, ttl=ttl))
        return self.pending.track(messages)

    def replies(self, messages: Iterable[Message], kind: type[P]) -> dict[int, P | Failure]:
        """Return each host's reply to the last messages."""
        by_id = dict(self.pending.match(messages))
        hosts = enumerate(self.node_ids)
        return {host: read_reply(by_id[id], kind) for host, id in hosts if id in by_id}

    def good_replies(self, messages: Iterable[Message], kind: type[P]) -> dict[int, P]:
        """As `replies`, but a failure is logged and left out."""
        good, self.failures = {}, []
        for host, reply in self.replies(messages, kind).items():
            if isinstance(reply, Failure):
                log_dropped(self.node_ids[host], reply.message)
                self.failures.append(reply.message)
            else:
                good[host] = reply
        return good
