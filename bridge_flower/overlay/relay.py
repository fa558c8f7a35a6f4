"""A centre that forwards each packet to the hosts that need it, and reads none of them."""

from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from bridge_flower.topology.graph import Topology

Sealed = TypeVar("Sealed")


class Relay(Generic[Sealed]):
    """The packets of one exchange, on their way between hosts."""

    def __init__(self, topology: Topology, placement: Sequence[Sequence[int]]) -> None:
        self.placement = placement
        self._needs = [
            sorted({s for n in own for s in topology.neighbourhoods[n].senders.tolist()} - {*own})
            for own in placement
        ]
        self._needed = {sender for senders in self._needs for sender in senders}
        self._packets: dict[int, Sealed] = {}

    @property
    def idle(self) -> bool:
        """Whether no edge crosses hosts."""
        return not self._needed

    def exports(self, host: int) -> list[int]:
        """Return the nodes of a host that another host listens to."""
        return [node for node in self.placement[host] if node in self._needed]

    def post(self, host: int, packets: Mapping[int, Sealed]) -> None:
        """Take a host's packets. It can speak for its own nodes only."""
        self._packets |= {node: packets[node] for node in self.exports(host) if node in packets}

    def deliver(self) -> list[dict[int, Sealed]]:
        """Return what each host needs, once for all its nodes, and start the next exchange."""
        packets, self._packets = self._packets, {}
        return [{node: packets[node] for node in needs if node in packets} for needs in self._needs]
