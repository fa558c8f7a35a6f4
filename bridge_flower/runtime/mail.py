"""The packets of one exchange: each is checked once, then shared by every inbox it reaches."""

from collections.abc import Mapping

import numpy as np

from bridge_flower.algorithms.base import Inbox
from bridge_flower.attacks.base import Packet
from bridge_flower.common import Vector
from bridge_flower.rules.stack import Stack, is_finite
from bridge_flower.topology.graph import Neighbourhood


class Mail:
    def __init__(self, packets: Mapping[int, Packet], like: Vector) -> None:
        self.packets = packets
        self.valid: dict[int, Vector] = {
            sender: packet
            for sender, packet in packets.items()
            if isinstance(packet, np.ndarray)
            and (packet.shape, packet.dtype) == (like.shape, like.dtype)
            and is_finite(packet)
        }
        self._malformed = {
            sender
            for sender, packet in packets.items()
            if packet is not None and sender not in self.valid
        }
        self._rows = {sender: row for row, sender in enumerate(self.valid)}
        # `like` comes last so that the stack has a layout even if nothing valid arrived.
        self._stack = Stack.of([vector] for vector in [*self.valid.values(), like])

    def inbox(self, own: Vector, neighbourhood: Neighbourhood) -> Inbox:
        senders, weights = neighbourhood.senders, neighbourhood.weights
        listed = senders.tolist()
        rows = np.array([self._rows.get(sender, -1) for sender in listed], np.intp)
        heard = rows >= 0
        return Inbox(
            own=Stack.of([[own]]),
            neighbours=self._stack.take(rows[heard]),
            senders=senders[heard],
            weights=weights[heard],
            dropped=len(self._malformed.intersection(listed)),
        )
