"""Metrics that nodes report about themselves, of which any may be false."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import MetricRecord, RecordDict

from bridge_flower.flower.grid import logger
from bridge_flower.rules import Median, Rule
from bridge_flower.tasks.app.reports.columns import columns
from bridge_flower.tasks.app.reports.records import content_of, report_of
from bridge_flower.tasks.app.reports.round import Reports

Aggregator = Callable[[list[RecordDict], str], MetricRecord]


def medians(reports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the median of each number, or list of numbers, that most of the nodes report."""
    numeric = {key: c for key, c in columns(reports, Median()).items() if c.shape is not None}
    found = {key: column.middle()[1] for key, column in numeric.items()}
    return {key: median.tolist() for key, median in found.items() if np.isfinite(median).all()}


def enough(reports: int, least: int) -> bool:
    if 0 < reports < least:
        logger.warning(
            "Left out the metrics: the %d who gave some might all be Byzantine.", reports
        )
    return reports >= least


def metric_records(claim: Any) -> RecordDict:
    """Return the `MetricRecord`s that a node has sent as JSON, or none if they are malformed."""
    try:
        return RecordDict({name: MetricRecord(metrics) for name, metrics in claim.items()})
    except (AttributeError, TypeError, ValueError):
        return RecordDict()


def aggregate_metrics(
    contents: Sequence[RecordDict],
    rule: Rule,
    least: int,
    weight_key: str,
    aggregator: Aggregator | None,
) -> MetricRecord | None:
    """Aggregate the replies' `MetricRecord`s if there are at least `least`."""
    contents = [content for content in contents if content.metric_records]
    if not enough(len(contents), least):
        return None
    if aggregator is None:
        merged = [
            {key: value for record in c.metric_records.values() for key, value in record.items()}
            for c in contents
        ]
        return MetricRecord(Reports(merged, rule, weight_key).medians())
    reports = Reports.of_records(list(map(report_of, contents)), rule, weight_key)
    metrics = reports.given_to(lambda given: aggregator(list(map(content_of, given)), weight_key))
    reports.bound_means(metrics)
    return metrics
