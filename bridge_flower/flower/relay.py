"""The relay overlay: a server forwards each packet to the hosts that need it, and reads none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flwr.app import ArrayRecord

from bridge_flower.common import Clock
from bridge_flower.runtime.loop import HostLike, Overlay, Packets
from bridge_flower.topology.graph import Topology


@dataclass
class RelayOverlay(Overlay):
    """A host's end, for one message from the server. It pauses the loop after one exchange."""

    received: Packets | None
    """None if the server only asks for the host's first packets."""
    clock: Clock | None = None
    """The exchange that the packets are for, where the host may have missed some."""

    def exchange(self, host: HostLike) -> Packets | None:
        received, self.received = self.received, None
        clock = self.clock or host.clock
        if received is None or clock < host.clock:
            return None
        host.clock = clock
        return received


class Relay:
    """The server's end: the packets of one exchange, on their way between hosts."""

    def __init__(self, topology: Topology, placement: Sequence[Sequence[int]]) -> None:
        self.placement = placement
        self._needs = [
            sorted({s for n in own for s in topology.neighbourhoods[n].senders.tolist()} - {*own})
            for own in placement
        ]
        self._needed = {sender for senders in self._needs for sender in senders}
        self._packets: dict[int, ArrayRecord] = {}

    @property
    def idle(self) -> bool:
        """Whether no edge crosses hosts."""
        return not self._needed

    def exports(self, host: int) -> list[int]:
        """Return the nodes of a host that another host listens to."""
        return [node for node in self.placement[host] if node in self._needed]

    def imports(self, host: int) -> dict[int, list[int]]:
        """Return the nodes that a host listens to, by the other host that has them."""
        needs = set(self._needs[host])
        heard = ([node for node in own if node in needs] for own in self.placement)
        return {other: nodes for other, nodes in enumerate(heard) if nodes}

    def post(self, host: int, packets: Mapping[int, ArrayRecord]) -> None:
        """Take a host's packets. It can speak for its own nodes only."""
        self._packets |= {node: packets[node] for node in self.exports(host) if node in packets}

    def deliver(self) -> list[dict[int, ArrayRecord]]:
        """Return what each host needs, once for all its nodes, and start the next exchange."""
        packets, self._packets = self._packets, {}
        return [{node: packets[node] for node in needs if node in packets} for needs in self._needs]
