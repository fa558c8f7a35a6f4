"""A reply's records as one flat report, and back."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from flwr.app import MetricRecord, RecordDict

Report = dict[Any, Any]
"""All that one node reported."""


class Key(NamedTuple):
    """Where a value lies in a reply. With no name, the value is the type of the record."""

    record: str
    name: str | None = None


def report_of(content: Mapping[str, Any]) -> Report:
    report: Report = {}
    for name, record in content.items():
        report[Key(name)] = type(record)
        report.update({Key(name, key): value for key, value in record.items()})
    return report


def content_of(report: Report) -> RecordDict:
    """Each call gives records of its own, since some strategies empty them as they read."""
    records = {key.record: kind() for key, kind in report.items() if key.name is None}
    for (record, name), value in report.items():
        if name is not None and record in records:
            records[record][name] = list(value) if isinstance(value, list) else value
    return RecordDict(records)


def place_of(metric: str, reports: Sequence[Report]) -> Key | None:
    """Return where most of the reports hold a metric."""
    places = Counter(
        key
        for report in reports
        for key in report
        if key.name == metric and issubclass(report[Key(key.record)], MetricRecord)
    )
    return max(places, key=places.__getitem__, default=None)


def named(keys: Iterable[Hashable]) -> str:
    """Return keys, which a peer may have made up, as text for the log."""
    names = dict.fromkeys((key.name or key.record) if isinstance(key, Key) else key for key in keys)
    return ", ".join(f"{name!r:.60}" for name in names)[:400]
