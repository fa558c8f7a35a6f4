"""One column of a table: numbers as people write them, or text, with some cells missing."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import ConfigError, Mask, Vector
from bridge_flower.common.text import ABSENT
from bridge_flower.data.tables.sheets import Sheet

_POINT, _COMMA = ".", ","
_ORNAMENTS = str.maketrans("−", "-", " \u00a0\u202f'’$€£¥%")  # noqa: RUF001
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{group}]\d{{3}})+|\d*)([{mark}]\d*)?(e[+-]?\d+)?",
        re.IGNORECASE | re.ASCII,
    )
    for mark, group in ((_POINT, _COMMA), (_COMMA, _POINT))
}


@dataclass
class Column:
    """One column of all the files, end to end."""

    name: str
    sheets: Sequence[Sheet]
    numeric: bool | None = None
    """What a schema or the key `categorical` says. Otherwise the cells decide."""

    @property
    def cells(self) -> NDArray[Any]:
        return np.concatenate([sheet.columns[self.name] for sheet in self.sheets])

    @property
    def title(self) -> str:
        return self.sheets[0].titles[self.name]

    @property
    def typed(self) -> bool:
        return all(self.name in sheet.typed for sheet in self.sheets)

    @cached_property
    def readings(self) -> dict[str, Vector]:
        """The numbers under each decimal mark that fits every cell. Empty for a column of text.

        A missing cell is NaN.
        """
        if self.numeric is False:
            return {}
        if (plain := _plain(cells := self.cells)) is not None:
            return {_POINT: plain}
        if (absent := self.holds(ABSENT)).all() and not self.numeric:
            return {}
        if (plain := _plain(np.where(absent, "0", cells))) is not None:
            return {_POINT: np.where(absent, np.nan, plain)}
        texts, inverse = np.unique(cells, return_inverse=True)
        tried = {mark: _numbers(texts.tolist(), mark)[inverse] for mark in _NUMBERS}
        unread = min((np.isnan(numbers) & ~absent for numbers in tried.values()), key=np.sum)
        if unread.any() and self.numeric:
            raise self.error(unread, "is not a number, as the schema wants. Mend or empty it")
        if unread.any() and (~absent).sum() >= 2 * unread.sum():
            mend = f"Mend or empty it, or set categorical={self.title!r:.40}"
            raise self.error(unread, f"is not a number like the others. {mend}")
        return {mark: n for mark, n in tried.items() if not np.isnan(n[~absent]).any()}

    @property
    def markers(self) -> set[str]:
        """What a column of numbers has in its missing cells, in lower case."""
        gaps = self.gaps(())
        return set(np.strings.lower(self.cells[gaps]).tolist()) if gaps.any() else set()

    def holds(self, words: Collection[str]) -> Mask:
        cells = self.cells
        found = np.strings.str_len(cells) <= max(map(len, words), default=0)
        found[found] = [cell.lower() in words for cell in cells[found].tolist()]
        return found

    def gaps(self, markers: Collection[str]) -> Mask:
        """Find the missing cells. In text, where `None` may be a value, `markers` say which."""
        if self.readings:
            return np.isnan(next(iter(self.readings.values())))
        return self.holds({"", *markers})

    def numbers(self, decimal_comma: bool | None) -> Vector:
        """Choose a reading. `decimal_comma` is what the other columns show, if they do."""
        readings, present = dict(self.readings), ~self.gaps(())
        if decimal_comma and _COMMA not in readings and not self.typed:  # 1.234 may be 1234
            readings[_COMMA] = _numbers(self.cells.tolist(), _COMMA)
        first, *others = (n for n in readings.values() if not np.isnan(n[present]).any())
        if others and (differs := present & (first != others[0])).any():
            if decimal_comma is None:
                doubt = "may have a decimal comma, or one for thousands"
                raise self.error(differs, f"{doubt}. Write the numbers without commas")
            first = readings[_COMMA if decimal_comma else _POINT]
        if (vast := abs(first) > np.finfo(np.float32).max).any():
            raise self.error(vast, "is too large")
        return first

    def check_thousands(self, numbers: Vector, usual: float) -> None:
        """Refuse `1.234` if the schema's mean, `usual`, shows that it is more likely 1234."""
        present = ~np.isnan(numbers)
        if self.typed or not present.any() or abs(numbers[present].mean()) * 30 > abs(usual):
            return
        grouped = _numbers(self.cells.tolist(), _COMMA)
        if abs(grouped[present].mean() - usual) < abs(numbers[present].mean() - usual):
            problem = f"may have a point for thousands, since the schema's mean is {usual:.4g}"
            raise self.error(present & (grouped != numbers), f"{problem}. Write it without")

    def error(self, wrong: Mask, problem: str) -> ConfigError:
        row = int(wrong.argmax())
        cell = f"{self.cells[row]!r:.40}" if self.cells[row] else "the cell"
        for sheet in self.sheets:
            if row < len(sheet.lines):
                break
            row -= len(sheet.lines)
        return ConfigError(f"{sheet.where(row)}: {cell} in column {self.title!r:.40} {problem}.")


def has_decimal_comma(columns: Sequence[Column]) -> bool | None:
    if any(list(column.readings) == [_COMMA] for column in columns):
        return True
    pointed = (c.readings[_POINT] for c in columns if list(c.readings) == [_POINT] and not c.typed)
    return False if any((numbers % 1 > 0).any() for numbers in pointed) else None


def _plain(cells: NDArray[Any]) -> Vector | None:
    with suppress(ValueError):
        if np.isfinite(numbers := cells.astype(np.float64)).all():
            return numbers
    return None


def _numbers(texts: Sequence[str], mark: str) -> Vector:
    def number(text: str) -> float:
        if not _NUMBERS[mark].fullmatch(text := text.translate(_ORNAMENTS)):
            return np.nan
        return float(text.replace(_COMMA if mark == _POINT else _POINT, "").replace(mark, _POINT))

    return np.array([number(text) for text in texts])
