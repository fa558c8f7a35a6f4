"""Values that stand for a missing cell: those that the user names, and those that look so.

A column is refused if such a value fills 0.5% of its rows or two of the labels, and lies far from
the rest or is the only negative one.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bridge_flower.common import Mask, Vector
from bridge_flower.common.text import number_in
from bridge_flower.data.tables.columns import Column
from bridge_flower.data.tables.sheets import Sheet

_CUSTOMARY = re.compile(r"-?((9+[6-9]|88+|77+)(\.9+)?|3276[78]|65535|214748364[78])")
_ENDS = [slice(3), slice(2), slice(1), slice(-3, None), slice(-2, None), slice(-1, None)]
_FAR = 3
"""A value is far from the others at so many times the distance between their extremes."""
_MEASURED = 10
"""A column with so many different values holds measurements, and not codes."""
_FREQUENT = 0.005
"""A rarer value may be a spike, and does little harm once it is clipped."""


class Suspect(NamedTuple):
    values: list[str]
    cells: Mask
    others: tuple[float, float]
    """The extremes of the column's other values."""
    clear: bool


def holding(column: Column, values: Collection[str], decimal_comma: bool | None) -> Mask:
    """Find the cells of a column of numbers that equal one of the values, however it is written."""
    numbers = []
    for value in values:
        with suppress(ValueError):
            numbers.append(number_in(value))
    return np.isin(column.numbers(decimal_comma), numbers)


def emptied(sheets: Sequence[Sheet], masks: Mapping[str, Mask]) -> list[Sheet]:
    """Empty some cells. Each column's mask runs over all the sheets, end to end."""
    changed, start = [], 0
    for sheet in sheets:
        rows = slice(start, start := start + len(sheet.lines))
        columns = {name: np.where(m[rows], "", sheet.columns[name]) for name, m in masks.items()}
        changed.append(replace(sheet, columns=sheet.columns | columns))
    return changed


def suspect_in(numbers: Vector, is_label: bool) -> Suspect | None:
    """Look among a column's lowest and highest values for codes that lie apart from the others."""
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    found = []
    for end in _ENDS:
        codes, rest = values[end], np.delete(values, end)
        if len(rest) < 2 or counts[end].min() < 2:
            continue
        names = [f"{code:.15g}" for code in codes]
        customary = all(map(_CUSTOMARY.fullmatch, names))
        if not (customary or ((codes < 0) & (codes % 1 == 0)).all()):
            continue
        gap, span = max(rest[0] - codes[-1], codes[0] - rest[-1]), _span(rest, codes[0] < rest[0])
        odd_sign = codes[-1] < 0 <= rest[0] and len(rest) >= _MEASURED
        # A small value, such as -1, may be the end of a scale.
        apart = (odd_sign or gap > _FAR * span) and abs(codes).min() >= 7
        if apart or (customary and gap > span) or (odd_sign and counts.argmax() < len(codes)):
            cells = np.isin(numbers, codes)
            frequent = cells.sum() > 2 and cells.mean() >= _FREQUENT
            clear = bool(apart and (is_label or frequent))
            found.append(Suspect(names, cells, (rest[0], rest[-1]), clear))
    return max(found, key=lambda suspect: suspect.clear, default=None)


def _span(values: Vector, without_highest: bool) -> float:
    """The other end of a column may hold a sentinel too."""
    if len(values) >= _MEASURED:
        values = values[:-1] if without_highest else values[1:]
    return float(values[-1] - values[0])
