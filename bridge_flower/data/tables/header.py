"""Which line of a table names its columns, and which column is the label."""

import itertools
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bridge_flower.common import ConfigError, suggest
from bridge_flower.common.text import ABSENT, Line, folded, number_in
from bridge_flower.data.reading import Reading

USUAL_LABELS = ("label", "target", "class", "y")

_NO_HEADER = "If the file has no header, set header=false and give label as a position from 0"


class Header(NamedTuple):
    line: Line
    """With `header=false`, it is line 0, and names the columns by their positions."""
    label: str
    ignored: dict[str, str]
    """The names in the key `ignore`, under their folded form. The file may lack some."""
    warnings: Sequence[str] = ()


def find_header(path: Path, top: Sequence[Line], how: Reading) -> Header:
    """Find the line that names the label, among a table's first lines. Titles may stand above."""
    top = [line.trimmed() for line in top]
    if not how.header:
        return _by_position(path, max(len(line.cells) for line in top), how)
    width = max(2, statistics.median_low(len(line.cells) for line in top[len(top) // 2 :]))
    candidates = [line for line in top if len(line.cells) >= width]
    for line in [*candidates, *(line for line in top if len(line.cells) > 1)]:
        if candidates and _is_row_under(candidates[0], line, top):
            continue
        if label := _label_in(path, line.cells, how.label):
            doubtful = how.header is not True and _is_like_data(line, label, top)
            warnings = [_doubt(path, line)] if doubtful else []
            return Header(line, label, {folded(name): name for name in how.ignore}, warnings)
    if not candidates:
        raise ConfigError(f"{path} has one column. Put commas, semicolons or tabs between cells.")
    first = candidates[0]
    if how.header is not True and _is_like_data(first, "", top):
        raise _like_data(path, first)
    problem = f"has no column {how.label!r:.40}" if how.label else "needs label=COLUMN"
    where = f", with line {first.number} as its header" if first.number else ""
    raise ConfigError(f"{path} {problem}{where}. {suggest(how.label, first.cells):.300}")


def _label_in(path: Path, titles: Sequence[str], label: str) -> str:
    """Return the folded title that is `label`, or else a usual name for it. It is empty if none."""
    wanted = [folded(label)] if label else USUAL_LABELS
    found = [name for name in wanted if name in map(folded, titles)]
    if len(found) > 1:
        raise ConfigError(f"In {path}, the label may be {' or '.join(found)}. Set label.")
    return found[0] if found else ""


def position(path: Path, key: str, given: str, width: int) -> str:
    """Return the name of a column of a table without a header."""
    if re.fullmatch(r"\s*-?[0-9]{1,9}\s*", given) and -width <= int(given) < width:
        return str(int(given) % width)
    raise ConfigError(
        f"With header=false, {key} must be a position in {path}: from 0 to {width - 1}, or -1 "
        f"for the last column. It is {given!r:.40}."
    )


def _by_position(path: Path, width: int, how: Reading) -> Header:
    label = position(path, "label", how.label, width)
    ignore = [position(path, "ignore", given, width) for given in how.ignore]
    return Header(Line(0, list(map(str, range(width)))), label, {name: name for name in ignore})


def _doubt(path: Path, line: Line) -> str:
    """Even steps, as in 0,1,2 or 2019,2020,2021, are how pandas and people number columns."""
    numbers = [int(cell) for cell in line.cells if re.fullmatch("[0-9]{1,9}", cell)]
    steps = {b - a for a, b in itertools.pairwise(numbers)}
    if len(numbers) < sum(map(bool, line.cells)) or len(steps) != 1 or min(steps) < 1:
        raise _like_data(path, line)
    return (
        f"Line {line.number} of {path} holds only numbers, and is taken for its header. "
        f"If it is one, set header=true. {_NO_HEADER}."
    )


def _like_data(path: Path, line: Line) -> ConfigError:
    return ConfigError(
        f"{path}, line {line.number}: {','.join(line.cells)!r:.60} looks like data, not like a "
        f"header. {_NO_HEADER}. If this line is its header, set header=true."
    )


def _is_row_under(first: Line, line: Line, top: Sequence[Line]) -> bool:
    """Say whether a line is a row under the header `first`, whatever names its cells resemble."""
    if line.number <= first.number or _is_like_data(first, "", top):
        return False
    others = [cells for number, cells in top if number > first.number]
    others = [cells for cells in others if cells != line.cells] or others
    numbers, recurring, names_numbers = 0, 0, False
    for place, cell in enumerate(line.cells):
        column = [row[place] for row in others if place < len(row) and row[place]]
        if _is_number(cell):
            numbers += 1
        elif cell in column:
            recurring += 1
        elif cell.lower() not in ABSENT:
            names_numbers |= 2 * sum(map(_is_number, column)) > len(column)
    if names_numbers:  # it is the header, or a row with a slip in it
        return recurring > 0 and 2 * (numbers + recurring) > len(line.cells)
    return numbers + recurring > 0


def _is_like_data(line: Line, label: str, top: Sequence[Line]) -> bool:
    """Say whether most of a line's cells, the label's among them, are like those below them."""
    below = [cells for number, cells in top if number > line.number and cells != line.cells]
    alike = {}
    for place, title in enumerate(line.cells):
        cells = [row[place] for row in below if place < len(row) and row[place]]
        alike[place] = _is_number(title) or title in cells
        is_name = title.lower() not in ABSENT
        if is_name and not alike[place] and cells and all(map(_is_number, cells)):
            return False
    labels = [alike[place] for place, title in enumerate(line.cells) if folded(title) == label]
    return (not label or any(labels)) and 2 * sum(alike.values()) > len(alike)


def _is_number(cell: str) -> bool:
    try:
        number_in(cell)
    except ValueError:
        return False
    return True
