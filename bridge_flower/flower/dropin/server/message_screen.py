"""Screening in front of a strategy of Flower's Message API."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from bridge_flower.common import ConfigError
from bridge_flower.flower.casting import in_form_of
from bridge_flower.flower.client_metrics import aggregate_metrics, enough
from bridge_flower.flower.dropin.models import local_keys, model_in, model_key, without
from bridge_flower.flower.dropin.privacy import check_privacy
from bridge_flower.flower.dropin.server.screen import Screen, inherited
from bridge_flower.flower.grid import PendingMessages, Sender, VerifiedGrid, logger, wait_for_nodes
from bridge_flower.flower.screening import (
    check_any_usable,
    contents_of,
    form_of,
    last_model,
    least_sample,
    quorum,
    screen_models,
)
from bridge_flower.flower.tally import Tally, commonest_reason, counting_replies, none_usable
from bridge_flower.rules.models.parts import Parts
from bridge_flower.tasks.app.reports.columns import common_names
from bridge_flower.tasks.app.reports.records import Report, content_of, report_of
from bridge_flower.tasks.app.reports.round import Reports
from bridge_flower.tasks.app.reports.training import safe_records

_FLOWERS_MEAN = FedAvg().train_metrics_aggr_fn
_TRAIN, _EVALUATE = "train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"


class MessageScreen(Screen, Strategy):
    """Screens the replies, and then lets `_inner` aggregate copies of the screened model."""

    _sent_as = ""
    """The name under which the strategy last sent the model."""
    _obstacle = ""
    """Why a round whose replies were usable gave no model."""

    @property
    @abstractmethod
    def _inner(self) -> Any:
        """What has the strategy's own methods: a wrapped strategy, or the next base class."""

    def _set_up_messages(self, keep_local: str | Iterable[str]) -> None:
        self._keep_local = [keep_local] if isinstance(keep_local, str) else list(keep_local)
        self._pending = PendingMessages()

    def _forget(self) -> None:
        super()._forget()
        self._obstacle, self._first_local = "", ArrayRecord()
        self._local: dict[int, ArrayRecord] = {}

    @property
    def _model_key(self) -> str:
        return self._sent_as or str(self._setting("arrayrecord_key", "arrays"))

    @property
    def _weight_key(self) -> str:
        return str(self._setting("weighted_by_key", "num-examples"))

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
        wait_for_nodes(grid, self._setting("min_available_nodes", 1), least_sample(self.rule))
        result = start(VerifiedGrid(grid))
        if isinstance(result, Result):  # a user's own `start` may return anything
            if self._obstacle and not result.arrays and not none_usable(self._tally):
                raise ConfigError(f"Nothing was trained. {self._obstacle}")
            result.arrays = last_model(result, initial_arrays, self._tally)
            vars(result)["suspects"] = self.suspects
        else:
            check_any_usable(self._tally)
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
        answers = self._answers(replies)
        if not self._pending.count:
            return self._inner.aggregate_train(server_round, [])  # type: ignore[no-any-return]
        model_name, weight_name = self._model_key, self._weight_key
        with counting_replies(self._tally):
            contents = contents_of(answers)
            models = {s: model_in(content, model_name) for s, content in contents.items()}
            claims = {s: _claim(content, weight_name) for s, content in contents.items()}
            arrays, good = self._screen_round(server_round, models, claims, self._pending.count)
        if self._first_local:
            for sender, parts in good.items():
                own = {key: parts.source[key] for key in self._first_local}
                self._local[sender.node_id] = ArrayRecord(own)
        if arrays is None:
            if (asked := self._pending.count) < (least := least_sample(self.rule)):
                self._obstacle = f"{self.rule!r} needs {least} nodes, and only {asked} were asked."
            return None, None
        kept, dropped = {sender: answers[sender] for sender in good}, len(contents) - len(good)
        if inherited(self._inner.aggregate_train, FedAvg.aggregate_train):
            # A mean of copies would only add rounding errors.
            return arrays, self._metrics(_TRAIN, dropped)([r.content for r in kept.values()])
        return self._aggregate_copies(server_round, arrays, kept, dropped)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        with self._sampling_enough("min_evaluate_nodes", len(list(grid.get_node_ids()))):
            return self._ask(self._inner.configure_evaluate(server_round, arrays, config, grid))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        answers = self._answers(replies)
        contents = contents_of(answers)
        kept = [answers[sender] for sender in self._not_excluded(contents)]
        asked, excluded = self._pending.count, len(contents) - len(kept)
        metrics_of = self._metrics(_EVALUATE, excluded)
        if inherited(self._inner.aggregate_evaluate, FedAvg.aggregate_evaluate):
            return metrics_of([reply.content for reply in kept])
        if asked and not enough(len(kept), quorum(self.rule, asked, excluded)):
            return None

        def aggregate(given: list[Report]) -> MetricRecord | None:
            copies = list(map(_holding, kept, map(content_of, given)))
            return self._inner.aggregate_evaluate(server_round, copies)  # type: ignore[no-any-return]

        sent = [report_of(reply.content) for reply in kept]
        reports = Reports.of_records(sent, self.rule, self._weight_key)
        with self._with_setting(_EVALUATE, lambda given, _: metrics_of(given) or MetricRecord()):
            metrics = reports.given_to(aggregate)
        reports.bound_means(metrics)
        return metrics

    def _ask(self, messages: Iterable[Message]) -> list[Message]:
        """Note the messages, and put each node's own values of `keep_local` in them."""
        messages = self._pending.track(messages)
        for message in messages:
            own = self._local.get(message.metadata.dst_node_id, self._first_local)
            if own and (name := model_key(message.content, self._model_key)):
                model = ArrayRecord({**message.content.array_records[name], **own})
                message.content = RecordDict({**message.content, name: model})
        return messages

    def _answers(self, replies: Iterable[Message]) -> dict[Sender, Message]:
        """Return each node's reply, in an order that owes nothing to the nodes' ids."""
        answers = self._pending.match(replies).items()
        return dict(sorted(answers, key=lambda answer: _reported(answer[1])))

    def _aggregate_copies(
        self, server_round: int, arrays: ArrayRecord, replies: dict[Sender, Message], dropped: int
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Run the strategy's own aggregation, as if each good node had sent the screened model."""
        contents = {sender: reply.content for sender, reply in replies.items()}
        if not (records := self._screen_records(server_round, arrays, contents, dropped)):
            return None, None
        sent = list(contents.values())
        others, changed = safe_records(sent, self.rule, self._weight_key)
        rare = {name for content in sent for name in content.array_records}.difference(records)
        self._warn_of_changes([*changed, *sorted(rare)])
        copies, order = [], common_names(sent)
        for reply, other in zip(replies.values(), others, strict=True):
            # Each gets records of its own, since some strategies empty them as they read.
            own = {**other, **{name: without(record) for name, record in records.items()}}
            copies.append(_holding(reply, RecordDict({n: own[n] for n in order if n in own})))
        metrics_of = self._metrics(_TRAIN, dropped)
        with self._with_setting(_TRAIN, lambda *_: metrics_of(sent) or MetricRecord()):
            stepped, metrics = self._inner.aggregate_train(server_round, copies)
        if not stepped:
            return stepped, metrics
        exempt = self._form.exempt if self._form else frozenset()
        if (model := in_form_of(replace(Parts.of(arrays), exempt=exempt), stepped)) is None:
            self._obstacle = "The strategy's own step gave NaN or infinity."
        return model, metrics

    def _screen_records(
        self,
        server_round: int,
        model: ArrayRecord,
        contents: dict[Sender, RecordDict],
        dropped: int,
    ) -> dict[str, ArrayRecord]:
        """Screen the other `ArrayRecord`s, such as control variates. Return all, or none."""
        names = common_names([content.array_records for content in contents.values()])
        records = {names[0] if len(names) == 1 else self._model_key: model}
        rule, asked = self.rule._keyed([server_round]), self._pending.count
        for name in [name for name in names if name not in records]:
            found = {
                sender: content.array_records.get(name) for sender, content in contents.items()
            }
            if 2 * sum(map(bool, found.values())) <= len(found):
                records[name] = ArrayRecord()
                continue
            reasons: Tally = {}
            with counting_replies(reasons):
                screened, _ = screen_models(rule, None, found, asked, excluded=dropped)
            if screened is None:
                self._obstacle = (
                    f"The record {name!r:.60} cannot be screened. {commonest_reason(reasons)}"
                )
                return {}
            records[name] = screened
        return records

    def _metrics(
        self, function: str, dropped: int
    ) -> Callable[[list[RecordDict]], MetricRecord | None]:
        """Return what aggregates metrics in the place of one of the strategy's two functions."""
        aggregator = self._setting(function, None)
        return partial(
            aggregate_metrics,
            rule=self.rule,
            least=quorum(self.rule, self._pending.count, dropped),
            weight_key=self._weight_key,
            aggregator=None if aggregator is _FLOWERS_MEAN else aggregator,
        )


def _holding(reply: Message, content: RecordDict) -> Message:
    other = copy.copy(reply)
    other.content = content
    return other


def _claim(content: RecordDict, key: str) -> Any:
    return next((record[key] for record in content.metric_records.values() if key in record), None)


def _reported(reply: Message) -> str:
    if reply.has_error():
        return ""
    records: dict[str, Any] = {**reply.content.metric_records, **reply.content.config_records}
    return repr([(name, sorted(records[name].items())) for name in sorted(records)])
