"""The packets of one exchange: each is checked once, then shared by every inbox it reaches."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge_flower.common import Indices, Packet, Vector
from bridge_flower.common.gpu import download, is_tensor, upload
from bridge_flower.defences.inbox import Inbox
from bridge_flower.rules.stacks.backends import is_finite, stack_of
from bridge_flower.rules.stacks.stack import Stack
from bridge_flower.topology.graph import Neighbourhood

_MISSING, _DROPPED = -1, -2
_NONE_REJECTED = np.empty(0, np.intp)


@dataclass(slots=True)
class Links:
    """The edges over which a message can reach one node in one exchange."""

    senders: Indices
    positions: Indices
    """Each sender's index among all the node's neighbours."""
    weights: Vector
    listeners: int
    lost: int = 0
    """How many more edges there are, whose message is lost."""
    ages: Indices | None = None

    @classmethod
    def all_of(cls, neighbourhood: Neighbourhood) -> "Links":
        senders = neighbourhood.senders
        return cls(senders, np.arange(len(senders)), neighbourhood.weights, neighbourhood.listeners)

    def among(self, senders: Collection[int]) -> "Links":
        """Return the edges, in and out, that the node shares with some of its neighbours."""
        kept = np.isin(self.senders, list(senders))
        ages = None if self.ages is None else self.ages[kept]
        chosen = self.senders[kept], self.positions[kept], self.weights[kept]
        return Links(*chosen, int(kept.sum()), self.lost, ages)


class Mail:
    """All the packets that a host holds in one exchange, from which it makes each node's inbox.

    Where delay is simulated, a packet has a row for each age that it may have on arrival.
    """

    valid: dict[int, Vector]
    """The packets that are finite, and have the shape and type of `like`, by sender."""
    _stack: Stack
    """The rows of the valid packets."""
    _rows: Indices
    """For each sender, its first row in `_stack`, or else `_MISSING` or `_DROPPED`."""
    _arrays: dict[int, Vector]
    """The rows that an attack has read. From a GPU each is copied once, for all its receivers."""

    def __init__(self, packets: Mapping[int, Packet], like: Vector) -> None:
        checked = {sender: _valid(packet, like) for sender, packet in packets.items()}
        self.valid = {sender: vector for sender, vector in checked.items() if vector is not None}
        # `like` comes last so that the stack has a layout even if nothing valid arrived.
        vectors = [*self.valid.values(), like]
        rows = vectors if like.ndim == 1 else [row for vector in vectors for row in vector]
        self._stack, self._arrays = stack_of([row] for row in rows), {}
        # The last entry stands for every sender beyond those that sent anything.
        self._rows = np.full(max(packets, default=0) + 2, _MISSING)
        self._rows[[sender for sender, packet in packets.items() if packet is not None]] = _DROPPED
        self._rows[list(self.valid)] = np.arange(len(self.valid)) * (len(rows) // len(vectors))

    def received(self, links: Links) -> dict[int, Vector]:
        """Return the valid vectors that reach one node, by sender, as arrays."""
        found = zip(links.senders.tolist(), self._rows_of(links).tolist(), strict=True)
        return {sender: self._array(row) for sender, row in found if row >= 0}

    def inbox(
        self, node: int, own: Vector, links: Links, replaced: Mapping[int, Packet] | None = None
    ) -> Inbox:
        """Return what reaches one node. Some senders' packets may be replaced for it alone."""
        rows, stack = self._rows_of(links), self._stack
        in_stack = self.valid.get(node) is own
        mine = stack.take(self._rows[node : node + 1]) if in_stack else stack_of([[own]])
        if replaced:
            rows, stack = _with_replaced(
                rows.tolist(), stack, links.senders.tolist(), replaced, own
            )
        if min(rows.tolist(), default=0) >= 0:
            return Inbox(
                mine, stack.take(rows), links.positions, links.weights.copy(), _NONE_REJECTED
            )
        arrived, rejected = rows >= 0, links.positions[rows == _DROPPED]
        return Inbox(
            mine,
            stack.take(rows[arrived]),
            links.positions[arrived],
            links.weights[arrived],
            rejected,
            missing=int((rows == _MISSING).sum()),
        )

    def _array(self, row: int) -> Vector:
        if row not in self._arrays:
            self._arrays[row] = download(self._stack[row][0])
        return self._arrays[row]

    def _rows_of(self, links: Links) -> Indices:
        rows = self._rows.take(links.senders, mode="clip")
        return rows if links.ages is None else rows + links.ages * (rows >= 0)


def _valid(packet: Any, like: Any) -> Vector | None:
    """Return a packet, on the device of `like`, if it has the same form and is finite."""
    if not (isinstance(packet, np.ndarray) or is_tensor(packet)) or packet.shape != like.shape:
        return None
    if isinstance(packet, np.ndarray) and is_tensor(like):
        alike = f"torch.{packet.dtype}" == str(like.dtype)
        return upload(packet, like.device) if alike and np.isfinite(packet).all() else None
    return packet if packet.dtype == like.dtype and is_finite(packet) else None


def _with_replaced(
    rows: list[int], stack: Stack, senders: list[int], replaced: Mapping[int, Packet], like: Vector
) -> tuple[Indices, Stack]:
    """Return one receiver's rows in a stack of their own, with the valid replacements."""
    kept, others = list[int](), list[Vector]()
    for place, sender in enumerate(senders):
        if sender not in replaced and rows[place] >= 0:
            kept.append(rows[place])
            rows[place] = len(kept) - 1
    for sender, update in replaced.items():
        if (vector := _valid(update, like)) is not None:
            rows[senders.index(sender)] = len(kept) + len(others)
            others.append(vector)
        else:
            rows[senders.index(sender)] = _MISSING if update is None else _DROPPED
    stack = stack.take(np.array(kept, np.intp))
    return np.array(rows), stack + stack_of([update] for update in others) if others else stack
