"""Screening in front of a strategy of Flower's Message API."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from bridge_flower.common import ConfigError
from bridge_flower.flower.dropin.models import local_keys, model_in, model_key, without
from bridge_flower.flower.dropin.server.screen import Screen
from bridge_flower.flower.grid import PendingMessages, VerifiedGrid, error_text, wait_for_nodes
from bridge_flower.server import message_api
from bridge_flower.server.forms import form_of
from bridge_flower.server.privacy import check_privacy
from bridge_flower.server.screening import quorum
from bridge_flower.server.strategies import setting
from bridge_flower.server.tally import check_any_usable, counting_replies, log_dropped, logger


class MessageScreen(Screen, Strategy):
    """Screens the replies, and then lets `_inner` aggregate copies of the screened model."""

    _sent_as = ""
    """The name under which the strategy last sent the model."""
    _obstacle = ""
    """Why a round whose replies were usable gave no model."""

    def _set_up_messages(self, keep_local: str | Iterable[str]) -> None:
        self._keep_local = [keep_local] if isinstance(keep_local, str) else list(keep_local)
        self._pending = PendingMessages()

    def _forget(self) -> None:
        super()._forget()
        self._obstacle, self._first_local = "", ArrayRecord()
        self._local: dict[Hashable, ArrayRecord] = {}

    @property
    def _model_key(self) -> str:
        return self._sent_as or str(setting(self, "arrayrecord_key", "arrays"))

    def summary(self) -> None:
        logger.info("\t├──> Screening: %r", self.rule)
        self._inner.summary()

    def _start_screened(
        self, start: Callable[[VerifiedGrid], Any], grid: Grid, initial_arrays: ArrayRecord
    ) -> Any:
        """Call a `start` method, and complete its result."""
        check_privacy(self)
        self._forget()
        # FedAvg would size its first sample by the nodes that happen to have registered.
        wait_for_nodes(grid, setting(self, "min_available_nodes", 1), self._screening.least_sample)
        result = start(VerifiedGrid(grid))
        check_any_usable(self._tally)
        if isinstance(result, Result):  # a user's own `start` may return anything
            if self._obstacle and not result.arrays:
                raise ConfigError(f"Nothing was trained. {self._obstacle}")
            result.arrays = message_api.last_model(result, initial_arrays)
            vars(result)["suspects"] = self.suspects
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        check_privacy(self)
        self._form = form_of(without(arrays))
        if not self._first_local:
            keys = local_keys(self._keep_local, arrays)
            self._first_local = ArrayRecord({key: arrays[key] for key in keys})
        with self._sampling_enough("min_train_nodes", len(list(grid.get_node_ids()))):
            messages = list(self._inner.configure_train(server_round, arrays, config, grid))
        sent = messages[0].content.array_records if messages else {}
        self._sent_as = next((name for name, record in sent.items() if record is arrays), "")
        return self._ask(messages)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        name, key = self._model_key, message_api.weight_key(self)
        with counting_replies(self._tally):
            answers, asked = self._answers(replies), self._pending.count
            if not asked:
                return self._inner.aggregate_train(server_round, [])  # type: ignore[no-any-return]
            models = {node: model_in(reply.content, name) for node, reply in answers.items()}
            claims = {node: _claim(reply.content, key) for node, reply in answers.items()}
            round, good = self._screen_round(server_round, models, claims, asked)
        for node, parts in good.items() if self._first_local else ():
            self._local[node] = ArrayRecord({key: parts.source[key] for key in self._first_local})
        if round is None:
            if asked < (least := self._screening.least_sample):
                self._obstacle = f"{self.rule!r} needs {least} nodes, and only {asked} were asked."
            return None, None
        kept = {node: answers[node] for node in good}
        step = message_api.aggregate_train(self, self._inner.aggregate_train, round, name, kept)
        self._warn_of_changes(step.changed)
        self._obstacle = step.obstacle or self._obstacle
        return step.model, step.metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        with self._sampling_enough("min_evaluate_nodes", len(list(grid.get_node_ids()))):
            return self._ask(self._inner.configure_evaluate(server_round, arrays, config, grid))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        answers, asked, rule = self._answers(replies), self._pending.count, self._screening.rule
        kept, method = self._not_excluded(answers), self._inner.aggregate_evaluate
        least = quorum(rule, asked, len(answers) - len(kept)) if asked else 0
        return message_api.aggregate_evaluate(self, method, server_round, rule, least, kept)

    def _ask(self, messages: Iterable[Message]) -> list[Message]:
        """Note the messages, and put each node's own values of `keep_local` in them."""
        messages = self._pending.track(messages)
        for message in messages:
            own = self._local.get(message.metadata.dst_node_id, self._first_local)
            if own and (name := model_key(message.content, self._model_key)):
                model = ArrayRecord({**message.content.array_records[name], **own})
                message.content = RecordDict({**message.content, name: model})
        return messages

    def _answers(self, replies: Iterable[Message]) -> dict[Hashable, Message]:
        """Return the replies that are no errors by node, in an order that owes nothing to ids."""
        answers: dict[Hashable, Message] = {}
        matched: list[tuple[Hashable, Message]] = [*self._pending.match(replies)]
        for node, reply in sorted(matched, key=lambda pair: message_api.reported(pair[1])):
            while node in answers:  # the strategy has asked it more than once
                node = f"{node} again"
            if reply.has_error():
                log_dropped(node, f"it is an error ({error_text(reply)})")
            else:
                answers[node] = reply
        return answers


def _claim(content: RecordDict, key: str) -> Any:
    return next((record[key] for record in content.metric_records.values() if key in record), None)
