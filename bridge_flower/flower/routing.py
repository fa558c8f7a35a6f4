"""The strategy under both the bundled app and `BridgeT` and its kin. It only routes."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from bridge_flower.flower.federation import Questions
from bridge_flower.flower.records import address
from bridge_flower.flower.screening import drop
from bridge_flower.flower.seating import problem_with
from bridge_flower.overlay.relay import Relay


class RelayStrategy(Strategy):
    """Sends each host the packets of its nodes' neighbours. The hosts screen and step.

    A subclass seats the hosts, writes their instructions, and posts their packets to the relay.
    """

    def _seat(self, relay: Relay[ArrayRecord], node_ids: Sequence[int]) -> None:
        """Fix which SuperNode is which of the relay's hosts, for the whole run."""
        self._relay = relay
        self._node_ids = node_ids
        self._questions = Questions()

    @abstractmethod
    def _instruct(
        self, host: int, server_round: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> dict[str, Any]:
        """Return the records that a host needs beside its inbox."""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        records = {
            host: self._instruct(host, server_round, arrays, config) | address(inbox)
            for host, inbox in enumerate(self._relay.deliver())
        }
        return self._ask(records, MessageType.TRAIN)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return []  # a message is dear, so the bundled app's hosts report with their last step

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return None

    def _ask(self, records: Mapping[int, dict[str, Any]], message_type: str) -> list[Message]:
        return self._questions.ask(
            Message(RecordDict(content), self._node_ids[host], message_type)
            for host, content in records.items()
        )

    def _contents(self, replies: Iterable[Message]) -> dict[int, RecordDict]:
        """Return the replies of the hosts that are in good order, and log why any other is not."""
        contents = {}
        for host, reply in self._by_host(replies).items():
            if problem := problem_with(reply):
                drop(self._node_ids[host], problem)
            else:
                contents[host] = reply.content
        return contents

    def _by_host(self, replies: Iterable[Message]) -> dict[int, Message]:
        answers = {s.node_id: reply for s, reply in self._questions.answers(replies).items()}
        return {host: answers[id] for host, id in enumerate(self._node_ids) if id in answers}
