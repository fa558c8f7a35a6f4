"""The cells of an Excel workbook as text, so that they are read as those of a CSV file are."""

import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl
from openpyxl.utils import get_column_letter

from bridge_flower.common import ConfigError
from bridge_flower.common.text import Line, check_size, parsing

MAX_UNPACKED, MAX_CELLS = 256 * 2**20, 5_000_000

_LONGEST = 200


class Tab(NamedTuple):
    """One of a workbook's sheets."""

    lines: list[Line]
    reals: set[str]
    """The cells that were real numbers, whose point is a decimal point."""

    def padded(self) -> Iterator[Line]:
        """Yield lines of one length, without the empty columns on either side of the table."""
        filled = {place for line in self.lines for place, cell in enumerate(line.cells) if cell}
        start, end = min(filled), max(filled) + 1
        return (Line(number, (cells + [""] * end)[start:end]) for number, cells in self.lines)


def read_workbook(path: Path) -> dict[str, Tab]:
    """Return the visible sheets that hold anything. A formula gives the value that was saved."""
    check_size(path, MAX_UNPACKED)
    with parsing(path, "a workbook", "Save it again as .xlsx, without a password, or as CSV."):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED:
                raise _too_large(path)
        with warnings.catch_warnings(action="ignore"):  # of styles and charts that it cannot keep
            return _tabs(path)


def _tabs(path: Path) -> dict[str, Tab]:
    tabs: dict[str, Tab] = {}
    blank: dict[tuple[str, int], list[int]] = {}
    for name, number, row in _rows(path, formulas=False):
        # A formula whose result is the empty text has the type "str".
        if places := [at for at, c in enumerate(row) if c.value is None and c.data_type == "n"]:
            blank[name, number] = places
        cells = ["" if c.value is None else str(c.value).strip()[:_LONGEST] for c in row]
        if any(cells):
            tab = tabs.setdefault(name, Tab([], set()))
            tab.lines.append(Line(number, cells))
            tab.reals.update(str(cell.value) for cell in row if isinstance(cell.value, float))
    for name, number, row in _rows(path, formulas=True) if blank else ():
        for place in blank.get((name, number), ()):
            if row[place].data_type == "f":
                raise ConfigError(
                    f"{path}, sheet {name!r:.40}: the formula in {get_column_letter(place + 1)}"
                    f"{number} has no saved value. Open the file in a spreadsheet, and save it."
                )
    return tabs


def _rows(path: Path, formulas: bool) -> Iterator[tuple[str, int, tuple[Any, ...]]]:
    with path.open("rb") as file:
        book: Any = openpyxl.load_workbook(file, read_only=True, data_only=not formulas)
        count = width = 0
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # some programs declare a wrong size, which would cut rows off
            for number, row in enumerate(sheet.rows, 1):
                count, width = count + bool(row), max(width, len(row))
                if max(count * width, number) > MAX_CELLS:
                    raise _too_large(path)
                yield sheet.title, number, row


def _too_large(path: Path) -> ConfigError:
    return ConfigError(
        f"{path} has over {MAX_CELLS:,} cells, or unpacks to over {MAX_UNPACKED // 2**20} MiB. "
        "Save the table as CSV or Parquet."
    )
