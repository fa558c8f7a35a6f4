"""Talking to SuperNodes that may give a false identity."""

import inspect
import logging
import math
import time
from collections.abc import Iterable
from typing import Any

from flwr.app import Error, Message, MessageType, Metadata
from flwr.serverapp import Grid

logger = logging.getLogger("flwr.bridge")
"""A child of Flower's logger, so that `flwr run --stream` shows it."""

PATIENCE = 10.0
"""Seconds, from the first SuperNode, to wait for those that are expected but not required."""
_SETTLE = 0.2


def wait_for_nodes(
    grid: Grid, required: int = 1, expected: int = 0, resuming: bool = False
) -> list[int]:
    """Return the SuperNodes' ids, once no more are arriving.

    Even a simulation starts its ServerApp before it has registered its SuperNodes. After an
    outage they take longer to arrive, since each pauses for up to 20 s between its tries.
    """
    patience = 4 * PATIENCE if resuming else PATIENCE
    ids, deadline, notice = sorted(grid.get_node_ids()), math.inf, time.monotonic() + PATIENCE
    while True:
        time.sleep(_SETTLE)
        before, ids, now = ids, sorted(grid.get_node_ids()), time.monotonic()
        if len(ids) >= max(required, 1):
            deadline = min(deadline, now + patience)
            if now > deadline or (ids == before and len(ids) >= expected):
                return ids
        elif now > notice:
            logger.info("Waiting for SuperNodes: %d of %d are connected.", len(ids), required)
            notice = now + PATIENCE


def is_deployment(grid: Grid) -> bool:
    """Say whether the SuperNodes are real, and not a simulation's."""
    return getattr(grid.run, "primary_task_type", "") == "flwr-serverapp"


class VerifiedGrid(Grid):
    """A grid whose replies bear the id of the node that was asked.

    Up to Flower 1.42, a reply's own metadata is whatever its sender wrote. But the SuperLink lets
    only the addressee answer a message, so a reply that is pulled by that message's id alone is
    the addressee's. From 1.43 it is the reverse: any node may answer, but only under its own id.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._senders_are_true: bool = (
            grid._senders_are_true
            if isinstance(grid, VerifiedGrid)
            else "reply_to_message_ids" in inspect.signature(grid.pull_messages).parameters
        )
        self.trained = False
        """Whether any node has been asked to train."""

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.gather(messages, math.inf if timeout is None else timeout)

    def gather(
        self, messages: Iterable[Message], timeout: float, spare: int = 0, grace: float = 0
    ) -> list[Message]:
        """Return the replies that come in time.

        Once all but `spare` are in, the rest get as long again as those took, and `grace`.
        """
        started = time.monotonic()
        deadline = started + timeout
        waiting = {id: message for message in messages for id in self.push(message)}
        replies = []
        while True:
            late, unanswered = time.monotonic() >= deadline, 0
            for id, message in list(waiting.items()):
                if reply := self.pull(id, message):
                    replies.append(reply)
                    del waiting[id]
                elif (unanswered := unanswered + 1) > spare and not late:
                    break  # we must wait in any case, and each pull is a call
            if late or not waiting:
                return replies
            now = time.monotonic()
            if len(waiting) <= spare:
                deadline = min(deadline, now + (now - started) + grace)
            time.sleep(min(1.0, 0.002 + (now - started) / 50))

    def push(self, message: Message) -> list[str]:
        """Send one message, and return its id, unless the SuperLink refused it."""
        return [id for id in self.push_messages([message]) if id]

    def pull(self, id: str, asked: Message) -> Message | None:
        """Return the first reply to a message, if there is one yet."""
        try:
            for reply in self._grid.pull_messages([id]):
                senders = asked.metadata.dst_node_id, asked.metadata.src_node_id  # the SuperLink
                if self._senders_are_true and reply.metadata.src_node_id not in senders:
                    logger.warning("Dropped a reply from a node that was not asked.")
                    continue
                if reply.has_error():
                    return Message(reply.error, reply_to=asked)
                return Message(reply.content, reply_to=asked)
        except Exception as error:  # Flower decodes the sender's bytes here, and lets all through
            return Message(Error(0, f"its reply could not be fetched ({error!r})"), reply_to=asked)
        return None

    def set_run(self, run: Any) -> None:
        self._grid.set_run(run)

    @property
    def run(self) -> Any:
        return self._grid.run

    def create_message(self, *args: Any, **kwargs: Any) -> Message:
        return self._grid.create_message(*args, **kwargs)

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def get_nodes(self) -> Iterable[Any]:
        return self._grid.get_nodes()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        kinds = {message.metadata.message_type.partition(".")[0] for message in messages}
        self.trained |= MessageType.TRAIN in kinds
        return self._grid.push_messages(messages)

    def pull_messages(self, *args: Any, **kwargs: Any) -> Iterable[Message]:
        return self._grid.pull_messages(*args, **kwargs)


class PendingMessages:
    """The messages that a strategy last made, so that each is answered once at most."""

    def __init__(self) -> None:
        self._asked: list[Metadata] = []
        self.count = 0
        """How many nodes could have given the last answers."""

    def track(self, messages: Iterable[Message]) -> list[Message]:
        messages = list(messages)
        self._asked = [message.metadata for message in messages]  # a grid fills in their ids
        return messages

    def match(self, replies: Iterable[Message]) -> list[tuple[int, Message]]:
        """Return each first reply with the node that was asked, in order of node."""
        nodes = {asked.message_id: asked.dst_node_id for asked in self._asked if asked.message_id}
        answered, answers = set(), []
        for reply in replies:
            id = reply.metadata.reply_to_message_id
            if (id and id in answered) or (nodes and id not in nodes):
                logger.warning("Dropped a reply: it is not the first to a message of this round.")
                continue
            answered.add(id)
            # Messages that no grid sent have no ids, and their replies came from no peer.
            answers.append((nodes.get(id, reply.metadata.src_node_id), reply))
        self.count, self._asked = max(len(self._asked), len(answers)), []
        return sorted(answers, key=lambda pair: pair[0])


def error_text(reply: Message) -> str:
    """Return the gist of an error reply on one line. Flower puts it after Ray's traceback."""
    return printable(
        str(reply.error.reason).rpartition("occurred. Message: ")[2].removesuffix("'>")
    )


def printable(text: object) -> str:
    return "".join(filter(str.isprintable, " ".join(str(text)[-400:].split())))
