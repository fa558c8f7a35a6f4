"""Text files and tables, as people and spreadsheets save them."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from bridge_flower.common import ConfigError

_SEPARATORS = "\t;|, "
"""In order of preference: between semicolons a comma is a decimal mark, and a space is text."""
_SAMPLE_LINES = 200
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")


class Line(NamedTuple):
    number: int
    """As an editor counts, from 1."""
    cells: list[str]
    """Without the spaces around each, and without the empty ones at the end."""


def read_text(path: Path, limit: int) -> str:
    """Return a file of up to `limit` bytes, in UTF-8, UTF-16 or Windows-1252."""
    try:
        with path.expanduser().open("rb") as file:
            data = b"" if (large := path.expanduser().stat().st_size > limit) else file.read(limit)
    except OSError as error:
        raise ConfigError(f"Cannot read {path} ({error.strerror}).") from None
    if large:
        raise ConfigError(f"{path} is over the limit of {limit:,} bytes for such a file.")
    text = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if text is None or "\0" in str(text):
        raise ConfigError(f"{path} is not a text file. Save it as plain text, in UTF-8.")
    return str(text).removeprefix("\ufeff")


def read_table(path: Path, limit: int) -> Iterator[Line]:
    """Yield the lines that hold anything, split at the separator that fits the file best.

    Titles, headers and comments are the caller's to judge. Excel's `sep=` line is left out.
    """
    text = read_text(path, limit)
    try:
        separator = max(_SEPARATORS, key=lambda separator: _fit(text, separator))
        yield from _lines(text, separator)
    except csv.Error as error:
        raise ConfigError(f"{path} is not a table ({error}). Look for a stray quote.") from None


def number_in(cell: str) -> float:
    """Read a number with a decimal point or comma. Anything else is a ValueError."""
    cell = cell.replace("−", "-")
    return float(cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell)


def _fit(text: str, separator: str) -> tuple[bool, int]:
    """Say whether most lines are split at all, and how many into the commonest number of cells."""
    rows = list(itertools.islice(_rows(text[: 2**20], separator), _SAMPLE_LINES))
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    splits = 2 * widths.total() >= len(rows) and separator != " "
    return splits, max(widths.values(), default=0)


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(text.replace("\t", " ") if separator == " " else text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield reader.line_num, cells


def _lines(text: str, separator: str) -> Iterator[Line]:
    for number, cells in _rows(text, separator):
        while not cells[-1]:
            cells.pop()
        if number > 1 or not re.fullmatch("sep=.?", cells[0]):
            yield Line(number, cells)
