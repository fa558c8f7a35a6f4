"""The cells of a table's file, under their header, with the line that each came from."""

import itertools
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import ConfigError, Mask, require
from bridge_flower.common.text import Line, NotTextError, folded, read_text, split_table
from bridge_flower.data.reading import Reading
from bridge_flower.data.tables.header import Header, find_header

MAX_BYTES = 256 * 2**20
PARQUET, WORKBOOKS = (".parquet", ".pq"), (".xlsx", ".xlsm")
OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")

TOP_LINES, _LINES_AT_ONCE = 50, 2000
_TEXT = np.dtypes.StringDType()


class NoRowsError(ConfigError):
    pass


@dataclass(frozen=True)
class Sheet:
    path: Path
    titles: dict[str, str]
    """The name of each column as it is written, under its `folded` form."""
    columns: dict[str, NDArray[Any]]
    lines: NDArray[np.int64]
    label: str
    ignored: dict[str, str]
    """As in `Header`."""
    warnings: Sequence[str] = ()
    typed: Sequence[str] = ()
    """The columns that the file itself declares to be real numbers."""

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int) -> str:
        unit = "row" if self.path.suffix.lower() in PARQUET + WORKBOOKS else "line"
        return f"{self.path}, {unit} {self.lines[row]}"

    def only(self, kept: Mask) -> Self:
        columns = {name: cells[kept] for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[kept])


def read_sheet(path: Path, how: Reading, last: int = 0) -> Sheet:
    """Of a Parquet file, only the `last` rows are read, unless that is 0."""
    if path.suffix.lower() in PARQUET:
        return _read_parquet(path, how, last)
    if path.suffix.lower() in WORKBOOKS:
        return _read_workbook(path, how)
    try:
        return read_lines(path, split_table(read_text(path, MAX_BYTES), path), how)
    except NotTextError:
        if path.suffix.lower() in OTHER_WORKBOOKS:
            raise ConfigError(f"{path} is a workbook. Save it as .xlsx, or as CSV.") from None
        if zipfile.is_zipfile(path):
            raise ConfigError(
                f"{path} is a workbook or an archive. Name it .xlsx, or unpack it."
            ) from None
        raise


def read_lines(path: Path, lines: Iterator[Line], how: Reading, skipped: int = 0) -> Sheet:
    """The first `skipped` lines serve only to find the header."""
    if not (top := list(itertools.islice(lines, TOP_LINES))):
        raise NoRowsError(f"{path} is empty.")
    header = find_header(path, top, how)
    start = max(header.line.number, skipped)
    below = (line for line in itertools.chain(top, lines) if line.number > start)
    rows, blocks, numbers = _rows(path, below, header), [], []
    while block := list(itertools.islice(rows, _LINES_AT_ONCE)):
        blocks.append(np.array([line.cells for line in block], _TEXT))
        numbers += [line.number for line in block]
    if not blocks:
        raise NoRowsError(f"{path} has no rows under its header, on line {header.line.number}.")
    return _sheet(path, header, np.concatenate(blocks), np.array(numbers))


def _read_workbook(path: Path, how: Reading) -> Sheet:
    """Read the one sheet that has the label. Others may hold notes, or a key to the columns."""
    from bridge_flower.data.tables.workbook import read_workbook  # it loads openpyxl

    if not (tabs := read_workbook(path)):
        raise NoRowsError(f"{path} is empty.")
    labelled = [name for name, tab in tabs.items() if _has_label(path, tab.lines, how)]
    if len(labelled) > 1:
        raise ConfigError(
            f"{path} has a table on each of the sheets {labelled!s:.200}. Hide or remove all but "
            "one, or save each as a file in one folder."
        )
    tab = tabs[labelled[0]] if labelled else max(tabs.values(), key=lambda tab: len(tab.lines))
    sheet = read_lines(path, tab.padded(), how)
    typed = [name for name, cells in sheet.columns.items() if not tab.reals.isdisjoint(cells)]
    return replace(sheet, typed=typed)


def _has_label(path: Path, lines: Sequence[Line], how: Reading) -> bool:
    try:
        return not how.header or bool(find_header(path, lines[:TOP_LINES], how))
    except ConfigError:
        return False


def _read_parquet(path: Path, how: Reading, last: int) -> Sheet:
    require("duckdb", f"Reading {path}")
    from bridge_flower.data.tables.parquet import read_parquet

    titles, cells, reals, count = read_parquet(path, MAX_BYTES, last)
    if not len(cells):
        raise NoRowsError(f"{path} has no rows.")
    header = find_header(path, [Line(0, titles)], replace(how, header=bool(how.header)))
    typed = list(itertools.compress(_names(path, header), reals))
    numbers = 1 + np.arange(count - len(cells), count)
    return replace(_sheet(path, header, cells, numbers), typed=typed)


def _names(path: Path, header: Header) -> list[str]:
    names = [folded(cell) for cell in header.line.cells]
    for name, count in Counter(names).items():
        if count > 1 and name:
            where = f"{path}, line {header.line.number}" if header.line.number else path
            raise ConfigError(f"{where}: {name!r:.40} names {count} columns.")
    return names


def _sheet(path: Path, header: Header, cells: NDArray[Any], lines: NDArray[np.int64]) -> Sheet:
    names = _names(path, header)
    # A first column with no name is the row number that pandas and R write.
    for place, name in enumerate(names[1:], 1):
        if not name and (filled := cells[:, place] != "").any():
            raise ConfigError(
                f"{path}, line {lines[filled.argmax()]}: column {place + 1} has a value, but no "
                f"name on line {header.line.number}. Name it, or remove it."
            )
    named = {name: place for place, name in enumerate(names) if name}
    titles = {name: header.line.cells[place] for name, place in named.items()}
    columns = {name: cells[:, place] for name, place in named.items()}
    return Sheet(path, titles, columns, lines, header.label, header.ignored, header.warnings)


def _rows(path: Path, lines: Iterator[Line], header: Header) -> Iterator[Line]:
    names, unread = _names(path, header), header.ignored.keys() - {header.label}
    needed = max(count for count, name in enumerate(names, 1) if name not in unread)
    for line in lines:
        number, cells = line.trimmed()
        if len(cells) > len(names):
            raise ConfigError(
                f"{path}, line {number}: {len(cells)} cells, in a table of {len(names)} columns. "
                "Put quotes around a value that holds the separator."
            )
        remark = len(cells) == 1 and cells[0].startswith("#")
        header_again = folded(cells[-1]) == names[-1] and list(map(folded, cells)) == names
        if remark or (header_again and header.line.number):
            continue
        if len(line.cells) < needed:  # any cell may be the lost one, so nothing can be imputed
            raise ConfigError(
                f"{path}, line {number}: only {len(line.cells)} of {len(names)} cells. "
                "Leave an empty cell for each that is missing, or remove the line."
            )
        yield Line(number, cells + [""] * (len(names) - len(cells)))
