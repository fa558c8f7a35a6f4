"""An app's ClientApp at each node, and a grid that calls it in this process."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from numpy.typing import NDArray

from bridge_flower.common import ConfigError
from bridge_flower.tasks.app.flower_internals import (
    RUN_ID,
    SERVER_ID,
    empty_run,
    give_id,
)
from bridge_flower.tasks.app.node_config import naming_missing_keys
from bridge_flower.tasks.app.packing import NOTHING, pack, unpack
from bridge_flower.tasks.app.scratch import Scratch

FIRST_ID = 1000
"""Node k has the Flower node id 1000 + k."""

Contexts = dict[int, NDArray[Any]]
"""Each node's `context.state`, packed."""


class Clients(Grid):
    """The grid is for the queries of a ServerApp or its strategy, as for a client's first model."""

    def __init__(
        self,
        app: ClientApp,
        count: int,
        run_config: Mapping[str, Any],
        node_configs: Mapping[int | None, Mapping[str, Any]],
        scratch: Scratch | None = None,
    ) -> None:
        """`node_configs` has what the user adds to each node's usual one."""
        self.app, self.count, self._run_config = app, count, run_config
        self._node_configs, self.scratch = node_configs, scratch or Scratch()
        self._replies: dict[str, Message] = {}
        self.after_training: Contexts = {}
        """As each node's last training left it, where that is known here."""
        self.after_queries: Contexts = {}
        """Of the nodes in which a query has changed it since."""
        self.queries: list[Message] = []
        """Those that were answered since this list was last emptied."""

    def context(self, node: int | None) -> Context:
        """Return a node's context with an empty state. For None it is the server's."""
        place = {} if node is None else {"partition-id": node}
        given = self._node_configs.get(node, {})
        node_config: Any = {**place, "num-partitions": self.count, **given}
        id = SERVER_ID if node is None else FIRST_ID + node
        return Context(RUN_ID, id, node_config, RecordDict(), dict(self._run_config))

    def call(self, message: Message, state: NDArray[Any]) -> tuple[Message, NDArray[Any]]:
        """Return a node's reply, and its `context.state` afterwards."""
        context = self.context(node_of(message))
        context.state = unpack(state, context.state)
        with naming_missing_keys(context.node_config), self.scratch.entered():
            reply = self.app(message, context)
        if not isinstance(reply, Message):
            raise TypeError(f"it returned {type(reply).__name__}, and not a Message")
        return reply, pack(context.state) if context.state else NOTHING

    def answer(self, query: Message) -> Message:
        node = node_of(query)
        before = self.after_queries.get(node, self.after_training.get(node, NOTHING))
        reply, after = self.call(as_delivered(query, node), before)
        if after.tobytes() != before.tobytes():
            self.after_queries[node] = after
        return reply

    @contextmanager
    def trained(self, contexts: Contexts) -> Iterator[None]:
        """Within the block, queries see what a round's training has left in these nodes."""
        before, self.after_training = self.after_training, self.after_training | contexts
        self.after_queries = {n: c for n, c in self.after_queries.items() if n not in contexts}
        try:
            yield
        finally:
            self.after_training = before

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
            self.queries.append(as_delivered(message, node_of(message)))
            self._replies[ids[-1]] = self.answer(message)
        return ids

    def pull_messages(  # type: ignore[override, unused-ignore]
        self,
        reply_to_message_ids: Iterable[str] | None = None,
        *,
        message_ids: Iterable[str] | None = None,
    ) -> Iterable[Message]:
        """Flower has had both names for the ids. Without any, all replies are returned."""
        given = [ids for ids in (reply_to_message_ids, message_ids) if ids is not None]
        ids = [*(given[0] if given else self._replies)]
        return [self._replies.pop(id) for id in ids if id in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def set_run(self, run: Any) -> None:
        pass

    @property
    def run(self) -> Any:
        return empty_run()


def node_of(message: Message) -> int:
    return message.metadata.dst_node_id - FIRST_ID


def as_delivered(message: Message, node: int) -> Message:
    """Return a copy for one node. Messages share their records, which the app may change."""
    delivered = copy.deepcopy(message, {id(message.content): copy_of(message.content)})
    delivered.metadata.dst_node_id = FIRST_ID + node
    return delivered


def copy_of(content: Mapping[str, Any]) -> RecordDict:
    """Only the arrays' bytes are shared."""
    return RecordDict(
        {
            name: type(record)({key: copy.copy(value) for key, value in record.items()})
            for name, record in content.items()
        }
    )
