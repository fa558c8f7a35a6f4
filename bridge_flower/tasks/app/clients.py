"""An app's ClientApp at each node, and a grid that calls it in this process."""

from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from bridge_flower.common import ConfigError
from bridge_flower.tasks.app.flower_internals import RUN_ID, give_id

FIRST_ID = 1000
"""Node k has the Flower node id 1000 + k."""


class Clients(Grid):
    """The grid is for what a ServerApp asks before it trains, such as a client's first model."""

    def __init__(
        self,
        app: ClientApp,
        count: int,
        run_config: Mapping[str, Any],
        node_config: Mapping[str, Any] | None = None,
    ) -> None:
        """A device gives its `node_config`, and then answers for any node, from its own data."""
        self.app, self.count, self._run_config = app, count, run_config
        self._node_config = node_config or {}
        self._replies: dict[str, Message] = {}

    def call(self, message: Message, state: RecordDict) -> tuple[Message, RecordDict]:
        """Return a node's reply, and its `context.state` afterwards."""
        id = message.metadata.dst_node_id
        node_config: Any = {"partition-id": id - FIRST_ID, "num-partitions": self.count}
        node_config |= self._node_config
        context = Context(RUN_ID, id, node_config, state, dict(self._run_config))
        reply = self.app(message, context)
        if not isinstance(reply, Message):
            raise TypeError(f"it returned {type(reply).__name__}, and not a Message")
        return reply, context.state

    def get_node_ids(self) -> Iterable[int]:
        return list(range(FIRST_ID, FIRST_ID + self.count))

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message in messages:
            if message.metadata.message_type.partition(".")[0] == MessageType.TRAIN:
                raise ConfigError(
                    "The app's ServerApp sends train messages by itself. Have it call the start "
                    "method of a strategy, such as FedAvg."
                )
            give_id(message)
            ids.append(message.metadata.message_id)
            self._replies[ids[-1]], _ = self.call(message, RecordDict())
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(id) for id in message_ids if id in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))

    def create_message(self, *args: Any, **kwargs: Any) -> Message:
        raise NotImplementedError("Flower has deprecated create_message. Use Message(...).")

    def set_run(self, run: Any) -> None:
        pass

    @property
    def run(self) -> Any:
        return SimpleNamespace(run_id=RUN_ID)
