"""The packets of one exchange: each is checked once, then shared by every inbox it reaches."""

import math
from collections.abc import Mapping
from typing import TypeGuard

import numpy as np

from bridge_flower.algorithms.inbox import Inbox
from bridge_flower.attacks.base import Packet
from bridge_flower.common import Indices, Vector
from bridge_flower.rules.stack import Stack, is_finite
from bridge_flower.runtime.network import Links

_MISSING, _DROPPED = -1, -2


class Mail:
    """Where delay is simulated, a packet has a row for each age that it may have on arrival."""

    def __init__(self, packets: Mapping[int, Packet], like: Vector) -> None:
        self.valid: dict[int, Vector] = {
            sender: packet for sender, packet in packets.items() if _is_valid(packet, like)
        }
        # The last entry stands for every sender beyond those that sent anything.
        self._rows = np.full(max(packets, default=0) + 2, _MISSING)
        self._rows[[sender for sender, packet in packets.items() if packet is not None]] = _DROPPED
        self._rows[list(self.valid)] = np.arange(len(self.valid)) * math.prod(like.shape[:-1])
        # `like` comes last so that the stack has a layout even if nothing valid arrived.
        vectors = [*self.valid.values(), like]
        rows = vectors if like.ndim == 1 else np.concatenate(vectors)
        self._stack = Stack.of([row] for row in rows)

    def heard(self, links: Links) -> dict[int, Vector]:
        found = zip(links.senders.tolist(), self._rows_of(links).tolist(), strict=True)
        return {sender: self._stack[row][0] for sender, row in found if row >= 0}

    def inbox(self, own: Vector, links: Links, lies: Mapping[int, Packet]) -> Inbox:
        """Return what reaches one node, with `lies` in the place of their senders' packets."""
        rows, stack = self._rows_of(links), self._stack
        if lies:
            rows, stack = _replaced(rows.tolist(), stack, links.senders.tolist(), lies, own)
        heard = rows >= 0
        return Inbox(
            own=Stack.of([[own]]),
            neighbours=stack.take(rows[heard]),
            seats=links.seats[heard],
            weights=links.weights[heard],
            rejected=links.seats[rows == _DROPPED],
        )

    def _rows_of(self, links: Links) -> Indices:
        rows = self._rows.take(links.senders, mode="clip")
        return rows if links.ages is None else rows + links.ages * (rows >= 0)


def _is_valid(packet: Packet, like: Vector) -> TypeGuard[Vector]:
    return (
        isinstance(packet, np.ndarray)
        and (packet.shape, packet.dtype) == (like.shape, like.dtype)
        and is_finite(packet)
    )


def _replaced(
    rows: list[int], stack: Stack, senders: list[int], lies: Mapping[int, Packet], like: Vector
) -> tuple[Indices, Stack]:
    """Return one receiver's rows in a stack of their own, which holds the valid lies too."""
    kept, forged = list[int](), list[Vector]()
    for place, sender in enumerate(senders):
        if sender not in lies and rows[place] >= 0:
            kept.append(rows[place])
            rows[place] = len(kept) - 1
    for sender, lie in lies.items():
        if _is_valid(lie, like):
            rows[senders.index(sender)] = len(kept) + len(forged)
            forged.append(lie)
        else:
            rows[senders.index(sender)] = _MISSING if lie is None else _DROPPED
    stack = stack.take(np.array(kept, np.intp))
    return np.array(rows), stack + Stack.of([lie] for lie in forged) if forged else stack
