"""The nodes' reports, in the forms in which a user's own code gets them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from numbers import Real
from typing import Any, Self, TypeVar

import numpy as np

from bridge_flower.rules import Rule
from bridge_flower.server.middle import Numbers, middle
from bridge_flower.server.reports.columns import Column, columns
from bridge_flower.server.reports.records import Report, named, place_of, report_of
from bridge_flower.server.screening import FAR
from bridge_flower.server.tally import logger

Outcome = TypeVar("Outcome")

LARGEST_CLAIM = 2**40
"""The most samples that a node can have."""
LEEWAY = 10
"""A single number passes screening if it is within this factor of the middle ones."""
_INFINITE = 1e100
"""Stands for anything greater, so that a mean neither overflows nor looks like a maximum."""


class Reports:
    """One round's reports. Under `weight`, each has the node's number of samples."""

    def __init__(self, reports: Sequence[Report], rule: Rule, weight: object) -> None:
        self.sent, self._rule, self._weight = reports, rule, weight
        self._columns = columns(reports, rule)
        claims: list[Any] = [report.get(weight) for report in reports]
        usable = sorted(claim for claim in claims if _is_a_count(claim))
        usual = usable[len(usable) // 2] if usable else 1
        self._weights = [claim if _is_a_count(claim) else usual for claim in claims]
        # A node with no samples has no score. If none has any, the app does not count them.
        self._idle = [row for row, n in enumerate(self._weights) if not n and any(self._weights)]

    @classmethod
    def of_records(cls, contents: Iterable[Mapping[str, Any]], rule: Rule, weight_key: str) -> Self:
        reports = list(map(report_of, contents))
        return cls(reports, rule, place_of(weight_key, reports))

    def medians(self) -> Report:
        """Return the median of each number, or list of numbers, over the nodes that have one."""
        found = {k: c.middle(self._idle)[1] for k, c in self._numeric() if k != self._weight}
        if unknown := [key for key, v in found.items() if v.size and np.isnan(v).all()]:
            logger.warning("Left out %s: too few nodes have a score.", named(unknown))
        return {key: median.tolist() for key, median in found.items() if key not in unknown}

    def aggregated(self, function: Callable[[list[Report]], Outcome]) -> Outcome:
        """Return what a user's function makes of the reports, with no mean that extremes decide."""
        if isinstance(metrics := self._given_to(function), MutableMapping):
            self._bound_means(metrics)
        return metrics

    def _given_to(self, function: Callable[[list[Report]], Outcome]) -> Outcome:
        """Call a user's function with the true reports, so that extremes and totals are right.

        No reply may stop the run. So if the function fails, it gets reports that all have one
        form, and after that screened ones.
        """
        reports = self._true()
        if replaced := [k for k in self._changes(reports) if k in self._columns]:
            logger.warning("A node has no usable number for %s.", named(replaced))
        for fallbacks in [self._alike, self._limited], [self._limited]:
            try:
                return function(reports)
            except Exception as error:
                others = (fallback() for fallback in fallbacks)
                if not (reports := next((r for r in others if r != reports), [])):
                    raise
                logger.warning(
                    "Aggregating the reports failed (%.200r). Trying again with the other nodes' "
                    "values in the place of odd ones, for %s.",
                    *(error, named(self._changes(reports))),
                )
        return function(reports)

    def _bound_means(self, metrics: MutableMapping[Any, Any]) -> None:
        """In what a user's function returned, put the median for each mean that extremes decide.

        A mean is known by its value. A maximum, a minimum, a total and all else stay as they are.
        """
        true = columns(self._true(), self._rule)
        true = {key: column for key, column in true.items() if column.shape is not None}
        for name, value in list(metrics.items()):
            given = columns([{name: value}], self._rule)[name]
            if given.shape is None or not given.numbers.size:
                continue
            [found] = given.numbers
            if (key := self._mean_of(found, true)) is not None and key in self._columns:
                low, median, high = self._columns[key].middle(self._idle)
                margin = 1e-6 * abs(found)
                if (outside := (found + margin < low) | (found - margin > high)).any():
                    metrics[name] = np.where(outside, median, found).tolist()
                    logger.info("%s is a median: extreme reports decided the mean.", named([name]))
            elif given.shape == () and abs(found) >= _INFINITE:
                metrics[name] = float(found * np.inf)

    def screened(self, sampled: bool = False) -> tuple[list[Report], list[Any], list[Any]]:
        """Return reports that cannot steer a model, the keys that could not be screened, and the
        other keys under which they differ from those that were sent.

        Text, bytes and flags pass where more than b nodes sent the same, so that an honest one
        did. Otherwise they give way to what most nodes sent, if there is such a value.
        """
        reports, unscreened = self._limited(sampled), []
        for key, column in self._columns.items():
            if column.shape is None:
                votes = column.votes()
                vouched = [row for rows in votes if len(rows) > column.faults for row in rows]
                if 2 * len(vouched) <= column.size:
                    unscreened.append(key)
                for row in set(range(column.size)).difference(vouched):
                    reports[row][key] = column.values[votes[0][0]]
        return reports, unscreened, [key for key in self._changes(reports) if key not in unscreened]

    def _changes(self, reports: Sequence[Report]) -> list[Any]:
        """Return the keys under which some of these reports differ from those that were sent."""
        pairs = zip(self.sent, reports, strict=True)
        changed = (key for a, b in pairs for key in a | b if a.get(key) is not b.get(key))
        return list(dict.fromkeys(changed))

    def _numeric(self) -> list[tuple[Any, Column]]:
        return [(key, column) for key, column in self._columns.items() if column.shape is not None]

    def _true(self) -> list[Report]:
        """Return the reports as they were sent, but with the median for a score that is NaN."""
        reports = [dict(report) for report in self.sent]
        for key, column in self._numeric():
            median = column.middle(self._idle)[1]
            numbers = np.where(np.isnan(column.numbers), median, column.numbers)
            # A list of another length may be honest, and text in the place of a number is not.
            rows = column.values if column.shape else [n for n, r in enumerate(reports) if key in r]
            _put(reports, key, column, numbers.clip(-_INFINITE, _INFINITE), rows)
        for report, weight in zip(reports, self._weights, strict=True):
            if self._weight in report:
                report[self._weight] = weight
        return reports

    def _alike(self) -> list[Report]:
        """Return reports that all have the keys, the types and the shapes that most have."""
        reports: list[Report] = [{} for _ in self.sent]
        true = self._true()
        for key, column in self._columns.items():
            if column.shape is None:
                usual = column.values[column.votes()[0][0]]
            else:
                usual = column.plain(column.middle(self._idle)[1])
            for row, report in enumerate(reports):
                report[key] = true[row][key] if row in column.values else usual
        if self._weight in self._columns:
            for report, weight in zip(reports, self._weights, strict=True):
                report[self._weight] = weight if any(self._weights) else 1
        return reports

    def _limited(self, sampled: bool = False) -> list[Report]:
        """Return those reports with each number that lies far out clipped to the middle ones.

        A list has no leeway, since it may be the model's update itself. A `sampled` round may
        hold more than b attackers, so there the middle ones must also lie near the median.
        """
        reports = self._alike()
        for key, column in columns(reports, self._rule).items():
            if column.shape is not None:
                low, median, high = column.middle()
                numbers, leeway = column.numbers, 1 if column.shape else LEEWAY
                if sampled:
                    reach = FAR * middle(abs(numbers - median), 0)[1]
                    low, high = np.maximum(low, median - reach), np.minimum(high, median + reach)
                least = np.minimum(low / leeway, low * leeway)
                most = np.maximum(high / leeway, high * leeway)
                near = (least <= numbers) & (numbers <= most)
                limited = np.where(near, numbers, numbers.clip(low, high))
                _put(reports, key, column, limited, column.values)
        return reports

    def _mean_of(self, found: Numbers, true: Mapping[Any, Column]) -> Any | None:
        """Return the key whose mean this is, unless it is as near to an extreme or to a total."""
        alike = {key: column.numbers for key, column in true.items() if column.shape == found.shape}
        weights = np.array(self._weights if any(self._weights) else [1] * len(self.sent), float)

        def gap(figures: Iterable[Numbers]) -> float:
            return min(float(np.nan_to_num(abs(f - found), nan=np.inf).max()) for f in figures)

        means = {key: gap(_means(numbers, weights)) for key, numbers in alike.items()}
        exact = [
            figure
            for numbers in alike.values()
            for figure in (np.fmax.reduce(numbers), np.fmin.reduce(numbers), np.nansum(numbers, 0))
        ]
        key = min(means, key=means.__getitem__, default=None)
        close = key is not None and means[key] <= 1e-6 * abs(found).max()
        return key if close and means[key] < gap(exact) else None


def enough(reports: int, least: int) -> bool:
    if 0 < reports < least:
        logger.warning(
            "Left out the metrics: the %d who gave some might all be Byzantine.", reports
        )
    return reports >= least


def _means(numbers: Numbers, weights: Numbers) -> Iterator[Numbers]:
    """Yield the plain and the weighted mean, both with and without the nodes that lack a number."""
    for each in np.ones_like(weights), weights:
        total = np.tensordot(each, np.nan_to_num(numbers), 1)
        yield total / each.sum()
        yield total / np.maximum(np.tensordot(each, ~np.isnan(numbers), 1), 1e-300)


def _is_a_count(claim: Any) -> bool:
    return isinstance(claim, Real) and 0 <= float(claim) <= LARGEST_CLAIM


def _put(
    reports: list[Report], key: Any, column: Column, numbers: Numbers, rows: Iterable[int]
) -> None:
    """Write the numbers that differ from the column's into the reports."""
    for row in rows:
        if not np.array_equal(numbers[row], column.numbers[row], equal_nan=True):
            reports[row][key] = column.plain(numbers[row])
