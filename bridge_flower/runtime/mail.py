"""The packets of one exchange: each is checked once, then shared by every inbox it reaches."""

from collections.abc import Mapping

import numpy as np

from bridge_flower.algorithms.base import Inbox
from bridge_flower.attacks.base import Packet
from bridge_flower.common import Vector
from bridge_flower.rules.stack import Stack, is_finite
from bridge_flower.topology.graph import Neighbourhood

_MISSING, _DROPPED = -1, -2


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
        # The last entry stands for every sender beyond those that sent anything.
        self._rows = np.full(max(packets, default=0) + 2, _MISSING)
        self._rows[[sender for sender, packet in packets.items() if packet is not None]] = _DROPPED
        self._rows[list(self.valid)] = range(len(self.valid))
        # `like` comes last so that the stack has a layout even if nothing valid arrived.
        self._stack = Stack.of([vector] for vector in [*self.valid.values(), like])

    def inbox(self, own: Vector, neighbourhood: Neighbourhood) -> Inbox:
        rows = self._rows.take(neighbourhood.senders, mode="clip")
        heard = rows >= 0
        return Inbox(
            own=Stack.of([[own]]),
            neighbours=self._stack.take(rows[heard]),
            senders=neighbourhood.senders[heard],
            weights=neighbourhood.weights[heard],
            dropped=int(np.count_nonzero(rows == _DROPPED)),
        )
