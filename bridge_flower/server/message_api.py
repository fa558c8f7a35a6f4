"""What a strategy of Flower's Message API may see of the replies, once the models are screened.

`strategy` has the settings. `method` is its own way to aggregate, which screening has replaced.
"""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg, Result

from bridge_flower.common.npy import MalformedError
from bridge_flower.defences.memoryless import ByRule
from bridge_flower.rules import Rule
from bridge_flower.server.forms import Reals, reals_of, record_from
from bridge_flower.server.models import screen_models
from bridge_flower.server.reports.barring import barred
from bridge_flower.server.reports.columns import common_names
from bridge_flower.server.reports.records import Report, content_of
from bridge_flower.server.reports.round import Reports, enough
from bridge_flower.server.screening import Screening, quorum
from bridge_flower.server.step import Round, Step, in_form
from bridge_flower.server.strategies import is_fedavgs, setting, with_setting
from bridge_flower.server.tally import commonest_reason, counting_replies, logger

Aggregator = Callable[[list[RecordDict], str], MetricRecord]
Method = Callable[[int, list[Message]], Any]

_FLOWERS_MEAN = FedAvg().train_metrics_aggr_fn
TRAIN, _EVALUATE = "train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"


def aggregate_train(
    strategy: object, method: Method, round: Round, name: str, replies: Mapping[Any, Message]
) -> Step:
    """Run the method as if each good node had sent the screened model, as the record `name`."""
    contents = {sender: reply.content for sender, reply in replies.items()}
    sent, least = list(contents.values()), quorum(round.rule, round.asked, len(round.faulty))
    metrics_of = _metrics(strategy, TRAIN, round.rule, least)
    if is_fedavgs(method):  # a mean of copies would only add rounding errors
        return Step(round.model, metrics_of(sent))
    names = common_names([content.array_records for content in sent])
    name = names[0] if len(names) == 1 else name
    try:
        records = {other: _one_record(round, other, contents) for other in names if other != name}
    except MalformedError as error:
        return Step(None, obstacle=str(error))
    records[name] = round.model
    others, changed = _safe_reports(sent, round, weight_key(strategy))
    rare = {each for content in sent for each in content.array_records}.difference(records)
    copies, order = [], common_names(sent)
    for reply, other in zip(replies.values(), others, strict=True):
        # Each gets records of its own, since some strategies empty them as they read.
        own = {**other, **{n: ArrayRecord(dict(record)) for n, record in records.items()}}
        copies.append(_holding(reply, RecordDict({n: own[n] for n in order if n in own})))
    with with_setting(strategy, TRAIN, lambda *_: metrics_of(sent) or MetricRecord()):
        stepped, metrics = method(round.number, copies)
    return in_form(Step(stepped, metrics, [*changed, *sorted(rare)]), round)


def aggregate_evaluate(
    strategy: object, method: Method, number: int, rule: Rule, least: int, replies: list[Message]
) -> MetricRecord | None:
    """Run the method on the true reports, if there are at least `least`."""
    sent, metrics_of = [r.content for r in replies], _metrics(strategy, _EVALUATE, rule, least)
    if is_fedavgs(method):
        return metrics_of(sent)
    if not enough(len(replies), least):
        return None

    def aggregate(given: list[Report]) -> MetricRecord | None:
        return method(number, list(map(_holding, replies, map(content_of, given))))  # type: ignore[no-any-return]

    with with_setting(strategy, _EVALUATE, lambda given, _: metrics_of(given) or MetricRecord()):
        return Reports.of_records(sent, rule, weight_key(strategy)).aggregated(aggregate)


def aggregate_metrics(
    contents: Sequence[RecordDict],
    rule: Rule,
    least: int,
    weight_key: str,
    aggregator: Aggregator | None,
) -> MetricRecord | None:
    """Aggregate the replies' `MetricRecord`s if there are at least `least`."""
    contents = [content for content in contents if content.metric_records]
    if not enough(len(contents), max(least, 1)):
        return None
    if aggregator is None:
        merged = [
            {key: value for record in c.metric_records.values() for key, value in record.items()}
            for c in contents
        ]
        return MetricRecord(Reports(merged, rule, weight_key).medians())
    reports = Reports.of_records(contents, rule, weight_key)
    return reports.aggregated(lambda given: aggregator(list(map(content_of, given)), weight_key))


def metric_records(claim: Any) -> RecordDict:
    """Return the `MetricRecord`s that a node has sent as JSON, or none if they are malformed."""
    try:
        return RecordDict({name: MetricRecord(metrics) for name, metrics in claim.items()})
    except (AttributeError, TypeError, ValueError):
        return RecordDict()


def reported(reply: Message) -> str:
    """Return what orders replies, where their models do not. It owes nothing to the nodes' ids."""
    if reply.has_error():
        return ""
    records: dict[str, Any] = {**reply.content.metric_records, **reply.content.config_records}
    return repr([(name, sorted(records[name].items())) for name in sorted(records)])


def weight_key(strategy: object) -> str:
    return str(setting(strategy, "weighted_by_key", "num-examples"))


def last_model(result: Result, initial: ArrayRecord) -> ArrayRecord:
    if not result.arrays:
        logger.error("No round had enough good replies, so the model is the initial one.")
    return result.arrays or initial


def _metrics(
    strategy: object, function: str, rule: Rule, least: int
) -> Callable[[list[RecordDict]], MetricRecord | None]:
    """Return what aggregates metrics in the place of one of the strategy's two functions."""
    own = setting(strategy, function, None)
    aggregator, key = None if own is _FLOWERS_MEAN else own, weight_key(strategy)
    return partial(aggregate_metrics, rule=rule, least=least, weight_key=key, aggregator=aggregator)


def _one_record(round: Round, name: str, contents: Mapping[Hashable, RecordDict]) -> ArrayRecord:
    """Screen another `ArrayRecord` than the model, such as a control variate."""
    found = {sender: _arrays_in(c.array_records.get(name)) for sender, c in contents.items()}
    if 2 * sum(map(bool, found.values())) <= len(found):
        return ArrayRecord()
    screening = Screening(ByRule(round.rule), attackers=round.attackers)
    with counting_replies() as reasons:
        one = screen_models(screening, None, found, round.asked, round.number, faulty=round.faulty)
    if one.model is None:
        why = commonest_reason(reasons)
        raise MalformedError(f"The record {name!r:.60} cannot be screened. {why}")
    return record_from(one.model)


def _arrays_in(record: ArrayRecord | None) -> Reals | MalformedError:
    try:
        return reals_of(record or {})
    except MalformedError as error:
        return MalformedError(f"an array is unusable: {error}")


def _safe_reports(
    contents: Sequence[RecordDict], round: Round, weight_key: str
) -> tuple[list[dict[str, Any]], list[Any]]:
    """Return each reply's metric and config records, screened, and the keys that this changed."""
    others = [{k: v for k, v in c.items() if not isinstance(v, ArrayRecord)} for c in contents]
    reports = Reports.of_records(others, round.rule, weight_key)
    screened, unscreened, changed = reports.screened(bool(round.attackers))
    return [
        {
            name: barred(record, [key.name for key in unscreened if key.record == name])
            for name, record in content_of(report).items()
        }
        for report in screened
    ], changed


def _holding(reply: Message, content: RecordDict) -> Message:
    other = copy.copy(reply)
    other.content = content
    return other
