"""The reports that a strategy's own aggregation of the models gets, which may steer the model."""

from collections import UserDict
from collections.abc import Collection, ItemsView, Mapping, Sequence, ValuesView
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from bridge_flower.common import ConfigError
from bridge_flower.rules import Rule
from bridge_flower.tasks.app.reports.records import Key, Report, content_of, named, report_of
from bridge_flower.tasks.app.reports.round import Reports

SAMPLES, LOSS = Key("", "num_examples"), Key("", "loss")
"""Where a report of the older API has these fields. A metric's key is its name, so none clashes."""


def safe_records(
    contents: Sequence[RecordDict], rule: Rule, weight_key: str
) -> tuple[list[RecordDict], list[Any]]:
    """Return each reply's metric and config records, screened, and the keys that this changed."""
    others = [{k: v for k, v in c.items() if not isinstance(v, ArrayRecord)} for c in contents]
    reports = Reports.of_records(list(map(report_of, others)), rule, weight_key)
    screened, unscreened = reports.screened()
    safe = list(map(content_of, screened))
    for content in safe:
        for name in {key.record for key in unscreened}.intersection(content):
            kind = _Metrics if isinstance(content[name], MetricRecord) else _Config
            content[name] = kind.of(content[name], [k.name for k in unscreened if k.record == name])
    return safe, _changed(reports, screened, unscreened)


def safe_metrics(
    results: Sequence[tuple[int, Mapping[str, Any]]], rule: Rule
) -> tuple[list[tuple[int, Any]], list[Any]]:
    """Do as `safe_records` does, for the older API's `num_examples` and `metrics`."""
    reports = Reports([{**metrics, SAMPLES: count} for count, metrics in results], rule, SAMPLES)
    screened, unscreened = reports.screened()
    safe = [
        (
            report[SAMPLES],
            _Older.of(metrics_in(report), unscreened) if unscreened else metrics_in(report),
        )
        for report in screened
    ]
    return safe, _changed(reports, screened, unscreened)


def metrics_in(report: Report) -> dict[str, Any]:
    """Return the `metrics` in a report of the older API."""
    return {key: value for key, value in report.items() if not isinstance(key, Key)}


def _changed(reports: Reports, screened: list[Report], unscreened: list[Any]) -> list[Any]:
    return [key for key in reports.changes(screened) if key not in unscreened]


class _Guarded:
    """A record that ends the run if the strategy reads a value that could not be screened.

    Most such values, as a site's name, are never read there, and must not stop the app.
    """

    _unscreened: Collection[Any] = ()

    @classmethod
    def of(cls, values: Mapping[str, Any], unscreened: Collection[Any]) -> Any:
        record: Any = cls()
        record.update({key: [] if key in unscreened else value for key, value in values.items()})
        vars(record)["_unscreened"] = unscreened
        return record

    def __getitem__(self, key: str) -> Any:
        if key in self._unscreened:
            raise ConfigError(
                f"The strategy reads {named([key])} while it aggregates the models. The nodes "
                "differ in it, and it is not numbers of one shape, so it cannot be screened. Send "
                "an update as arrays. Read anything else in the function that aggregates metrics."
            )
        return super().__getitem__(key)  # type: ignore[misc]

    def items(self: Any) -> ItemsView[str, Any]:
        return ItemsView(self)

    def values(self: Any) -> ValuesView[Any]:
        return ValuesView(self)


class _Config(_Guarded, ConfigRecord):
    pass


class _Metrics(_Guarded, MetricRecord):
    pass


class _Older(_Guarded, UserDict[str, Any]):
    pass
