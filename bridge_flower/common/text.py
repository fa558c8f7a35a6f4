"""Text files and tables, as people and spreadsheets save them, and limits on their size."""

import codecs
import csv
import io
import itertools
import re
import resource
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import psutil

from bridge_flower.common import ConfigError, os_errors, parse_json

ABSENT = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
"""What people write for a missing cell, in lower case."""

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SEPARATORS = "\t;|, "
"""In order of preference: between semicolons a comma is a decimal mark, and a space is text."""
_SAMPLE_LINES, _SAMPLE_SIZE = 200, 2**19
_END = "\0"
"""Put after the last line. If it turns up within a cell, a quote was left open."""
_SMALL_FILE, _JSON_MEMORY_PER_BYTE = 10**6, 30
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
"""Where versions 2 and 1 of cgroups keep a container's limit, which psutil does not know."""
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")


class NotTextError(ConfigError):
    pass


class Line(NamedTuple):
    number: int
    """As an editor counts, from 1."""
    cells: list[str]
    """Without the spaces around each."""

    def trimmed(self) -> "Line":
        """Spreadsheets fill a line up with empty cells."""
        end = len(self.cells)
        while not self.cells[end - 1]:
            end -= 1
        return self if end == len(self.cells) else Line(self.number, self.cells[:end])


def read_text(path: Path, limit: int) -> str:
    """Return a file of up to `limit` bytes, in UTF-8, UTF-16 or Windows-1252."""
    check_size(path, limit)
    with os_errors(f"Cannot read {path}"), path.expanduser().open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:  # a pipe tells no size beforehand
        raise _too_large(path, limit)
    return decoded(data, path)


def decoded(data: bytes, path: Path) -> str:
    data = data.removeprefix(codecs.BOM_UTF8)  # Windows-1252 would make three letters of it
    # With no chunk to sample, it goes by the byte order mark and by what decodes. Its guesses
    # from the letters misread short files, in UTF-8 too.
    match = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise NotTextError(f"{path} is not a text file. Save it as plain text, in UTF-8.")
    return text


def split_table(text: str, path: Path) -> Iterator[Line]:
    """Return the lines that hold anything, split at the separator that fits the text best.

    Titles, headers and comments are the caller's to judge. Excel's `sep=` line is left out.
    DuckDB's reader will not do: it counts no lines, and may skip all rows above one too long.
    """
    if declared := re.match(r'"?sep=([^"\r\n])"?[,;\t]*(?=[\r\n])', text):
        return _lines(text[declared.end() :], declared[1], path)
    return _lines(text, _separator(text[:_SAMPLE_SIZE], path), path)


def plain_text(text: str) -> str:
    """Return the one form of a text, however it is typed."""
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def folded(name: str) -> str:
    """Return the one form of a column's name."""
    name = name[1:-1] if len(name) > 2 and name[0] == name[-1] == "'" else name
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def number_in(cell: str) -> float:
    """Read a number with a decimal point or comma. Anything else is a ValueError."""
    if "_" in cell:  # Python would read 1_2 as 12
        raise ValueError(f"{cell!r} is not a number")
    cell = cell.replace("−", "-")
    return float(cell.replace(",", ".") if "," in cell and _DECIMAL_COMMA.fullmatch(cell) else cell)


@contextmanager
def parsing(path: Path, form: str, mend: str = "Save it again.") -> Iterator[None]:
    """Turn what a library's parser raises, which may be anything, into one line."""
    try:
        yield
    except (ConfigError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())
        mend = "" if isinstance(error, OSError) else f" {mend}"
        raise ConfigError(f"Cannot read {path} as {form} ({reason:.200}).{mend}") from error


def check_size(path: Path, limit: int) -> None:
    """Refuse a file of over `limit` bytes unread. A missing one is left to whoever opens it."""
    with suppress(OSError):
        if path.expanduser().stat().st_size > limit:
            raise _too_large(path, limit)


def check_memory(path: Path, factor: int) -> None:
    """Refuse a file unread if so many times its size is more memory than this process can have."""
    with suppress(OSError):
        size = path.expanduser().stat().st_size
        if size > _SMALL_FILE and factor * size > (free := _free_memory()):
            raise ConfigError(
                f"{path} has {size / 1e6:,.0f} MB, and reading it would take about "
                f"{factor * size / 1e9:.1f} GB of memory, where {free / 1e9:.1f} GB is free. "
                "Use a smaller file, or more memory."
            )


def read_json(path: Path) -> Any:
    """Read a file that we wrote. One that is damaged, or far too large, is a ValueError."""
    check_memory(path, _JSON_MEMORY_PER_BYTE)
    return parse_json(path.read_bytes())


def _free_memory() -> int:
    used = psutil.Process().memory_info()
    free = [psutil.virtual_memory().available]
    for kind, taken in (resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.rss):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free.append(limit - taken)
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such cgroup, or a limit of "max"
            free.append(int(Path(file).read_text()) - used.rss)
    return max(0, min(free))


def _too_large(path: Path, limit: int) -> ConfigError:
    return ConfigError(f"{path} is over the limit of {limit:,} bytes for such a file.")


def _separator(sample: str, path: Path) -> str:
    rows = {separator: _sample_rows(sample, separator, path) for separator in _SEPARATORS}
    fits = {separator: _fit(rows[separator], separator) for separator in _SEPARATORS}
    best = max(_SEPARATORS, key=fits.__getitem__)
    even, even_by_spaces = fits[best][1], fits[" "][1]
    if best == "\t" and even_by_spaces > even:  # tabs on some lines, and spaces on others
        return " "
    if best == "," and even_by_spaces >= even:  # as in "alice bob 0,5"
        with_commas = [cell for cells in rows[" "] for cell in cells if "," in cell]
        if all(map(_DECIMAL_COMMA.fullmatch, with_commas)):
            return " "
    return best


def _sample_rows(sample: str, separator: str, path: Path) -> list[list[str]]:
    rows = []
    with suppress(ConfigError):  # the separator is wrong, or the sample ends within a quote
        for line in itertools.islice(_lines(sample, separator, path), _SAMPLE_LINES):
            rows.append(line.cells)
    return [cells for cells in rows if not cells[0].startswith("#")] or rows


def _fit(rows: list[list[str]], separator: str) -> tuple[bool, int]:
    """Say whether most lines are split at all, and how many into the commonest number of cells."""
    # A tab after a comma only lines the columns up, and a mark that ends a line splits nothing.
    padded = (",", ";") if separator == "\t" else ()
    widths = Counter(len(row) for row in rows if any(row[1:]) and not row[0].endswith(padded))
    splits = 2 * widths.total() >= len(rows) > 0 and separator != " "
    return splits, max(widths.values(), default=0)


def _lines(text: str, separator: str, path: Path) -> Iterator[Line]:
    # StringIO would hold four bytes for each character.
    lines: Iterator[str] = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")
    if separator == " ":
        lines = (line.replace("\t", " ").replace("\xa0", " ").strip() + "\n" for line in lines)
    reader = csv.reader(itertools.chain(lines, [_END]), delimiter=separator, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            if cells == [_END]:
                return
            if cells and cells[-1].endswith(_END):
                raise csv.Error("a quote is never closed")
            if any(cells := list(map(str.strip, cells))):
                yield Line(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"{path}, line {number}: {error}. Look for a stray quote.") from None
