"""Training that is done early, to see what a node replies, and is not done again in its round."""

from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256

from flwr.app import Message

from bridge_flower.common import Vector
from bridge_flower.tasks.app.clients import Clients, node_of
from bridge_flower.tasks.app.packing import pack

Answer = tuple[Message, Vector]
"""A reply, and the node's `context.state` afterwards."""
Call = Callable[[Message, Vector, int], Answer]


@dataclass
class Ahead:
    """It saves the time, and a client that keeps a file would otherwise change that twice."""

    clients: Clients
    _kept: dict[int, tuple[bytes, Answer]] = field(default_factory=dict)

    def keep(self, message: Message, context: Vector, round: int) -> Answer:
        asked = _digest(message, context, round)  # first, since the app may change the message
        answer = self.take(message, context, round)
        self._kept[node_of(message)] = asked, answer
        return answer

    def take(self, message: Message, context: Vector, round: int) -> Answer:
        kept = self._kept.pop(node_of(message), None)
        if kept and kept[0] == _digest(message, context, round):
            return kept[1]
        return self.afresh(message, context, round)

    def afresh(self, message: Message, context: Vector, round: int) -> Answer:
        return self.clients.call(message, context)


def _digest(message: Message, context: Vector, round: int) -> bytes:
    asked = pack([message.metadata.message_type, message.content, context, round])
    return sha256(asked.data).digest()
