"""What the nodes report under one key, side by side. Any of it may be false, odd or missing."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from flwr.app import Array

from bridge_flower.common.npy import MalformedError, view_npy
from bridge_flower.rules import Median, Rule, TrimmedMean
from bridge_flower.rules.tolerance import tolerated
from bridge_flower.server.middle import Numbers, middle

Name = TypeVar("Name", bound=Hashable)

_NUMBERS = "numbers"


def common_names(records: Sequence[Iterable[Name]]) -> list[Name]:
    """Return the names that most of the records have, in the order that is the commonest."""
    counts = Counter(name for names in records for name in names)
    orders = Counter(map(tuple, records)).most_common()
    names = dict.fromkeys(name for order, _ in orders for name in order)
    return [name for name in names if 2 * counts[name] > len(records)]


def columns(reports: Sequence[Mapping[Any, Any]], rule: Rule) -> dict[Any, "Column"]:
    """Return a column for each key that most of the reports have."""
    if not rule.b and not isinstance(rule, TrimmedMean):
        rule = Median()  # with no b, most rules still resist a minority, and the reports must too
    return {
        key: Column({row: r[key] for row, r in enumerate(reports) if key in r}, len(reports), rule)
        for key in common_names(reports)
    }


def medians(reports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the median of each number, or list of numbers, that most of the nodes report."""
    numeric = {key: c for key, c in columns(reports, Median()).items() if c.shape is not None}
    found = {key: column.middle()[1] for key, column in numeric.items()}
    return {key: median.tolist() for key, median in found.items() if np.isfinite(median).all()}


class Column:
    def __init__(self, values: dict[int, Any], size: int, rule: Rule) -> None:
        self.size, self._rule = size, rule
        self.faults = tolerated(rule, size)
        forms = {row: _form(value) for row, value in values.items()}
        kind = _of_most((kind for kind, _ in forms.values()), len(forms))
        form = _of_most(forms.values(), len(forms))
        self.values = {
            row: value
            for row, value in values.items()
            if kind in (None, forms[row][0]) and form in (None, forms[row])
        }
        """By row, those of the type and of the shape that most have, where most agree on one."""
        self.shape = form[1] if form and kind == _NUMBERS else None
        """The shape of the values, if they are numbers that can be compared."""

    @cached_property
    def numbers(self) -> Numbers:
        """A row for each report, with NaN where it has no number."""
        assert self.shape is not None
        numbers = np.full((self.size, *self.shape), np.nan)
        numbers[list(self.values)] = list(self.values.values())
        return numbers

    def middle(self, ignored: Sequence[int] = ()) -> tuple[Numbers, Numbers, Numbers]:
        """Return the lower end, the median and the upper end of the numbers between the extremes.

        All three lie in the honest nodes' range. They are NaN where too few gave a number.
        """
        numbers = self.numbers.copy()
        numbers[list(ignored)] = np.nan
        count = (~np.isnan(numbers)).sum(axis=0)
        # Up to b missing numbers count as the faults. More cannot all be, so attackers may remain.
        enough = (self.size - count <= self.faults) | (count > 2 * (self._rule.b or 1))
        return middle(np.where(enough | (not self.faults), numbers, np.nan), self.faults)

    def plain(self, numbers: Numbers) -> Any:
        """Return numbers as a report holds them: as whole ones, if most reports have such."""
        whole = sum(np.asarray(value).dtype.kind != "f" for value in self.values.values())
        if 2 * whole > len(self.values) and (abs(numbers) < 2**63).all():
            return np.round(numbers).astype(np.int64).tolist()
        return numbers.tolist()

    def votes(self) -> list[list[int]]:
        """Return the rows that hold each value, with the commonest value first."""
        rows: dict[Hashable, list[int]] = {}
        for row, value in self.values.items():
            same = value.data if isinstance(value, Array) else value
            rows.setdefault(tuple(same) if isinstance(same, list) else same, []).append(row)
        return sorted(rows.values(), key=len, reverse=True)


def _of_most(found: Iterable[Name], count: int) -> Name | None:
    return next((each for each, times in Counter(found).items() if 2 * times > count), None)


def _form(value: Any) -> tuple[Hashable, tuple[int, ...]]:
    """Return what kind of thing a value is, and its shape."""
    if isinstance(value, Array):
        try:
            return Array, view_npy(value.data).shape
        except MalformedError:
            return MalformedError, ()
    if isinstance(value, type):
        return value, ()
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, str | bytes | bool):
        return f"{type(value)} of {type(first)}", ()
    numbers = np.asarray(value)
    return (_NUMBERS if numbers.dtype.kind in "iuf" else object), numbers.shape
