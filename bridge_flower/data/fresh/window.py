"""Reading only the latest samples of files that may be large, and may be half written."""

import codecs
import itertools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np

from bridge_flower.common import ConfigError, os_errors
from bridge_flower.common.text import check_size, decoded, split_table
from bridge_flower.data.files.paths import Reader, node_npz
from bridge_flower.data.fresh.endings import Endings
from bridge_flower.data.own_data import TEST, read_npz
from bridge_flower.data.reading import Reading
from bridge_flower.data.samples import Samples
from bridge_flower.data.tables.sheets import (
    MAX_BYTES,
    OTHER_WORKBOOKS,
    PARQUET,
    TOP_LINES,
    WORKBOOKS,
    NoRowsError,
    Sheet,
    read_lines,
    read_sheet,
)

Part = TypeVar("Part", Sheet, Samples)

_BLOCK, _MOST_QUOTED_LINES = 2**20, 100
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")


@dataclass
class Window(Reader):
    """Serves for one reading. The latest samples are the last of the files last written."""

    size: int
    """How many it takes to train on, and as many of a test file. 0 takes all."""
    endings: Endings
    bites: bool = False
    """Whether it has left older samples out."""
    notes: list[str] = field(default_factory=list)
    _cut: dict[Path, int] = field(default_factory=dict)
    """For each file of which a middle was left out, how many lines were parsed."""

    def sheets(self, files: Mapping[str, Path], how: Reading) -> dict[str, Sheet]:
        return self._latest(files, lambda path, count: self._sheet(path, how, count))

    def arrays(self, files: Mapping[str, Path]) -> dict[str, Samples]:
        return self._latest(files, lambda path, count: node_npz(path, count and count + 1))

    def npz(self, path: Path) -> dict[str, Samples]:
        parts = read_npz(path, self.size and self.size + 1)
        return {name: self._last(part, self.size) for name, part in parts.items()}

    def images(self, labelled: dict[Path, str]) -> dict[Path, str]:
        if not 0 < self.size < len(labelled):
            return labelled
        self.bites, kept = True, set(sorted(labelled, key=_written_at)[-self.size :])
        return {path: label for path, label in labelled.items() if path in kept}

    def located(self, message: str) -> str:
        """Nobody has counted the lines that were left out, so count from the end."""

        def from_end(found: re.Match[str]) -> str:
            number = int(found[2])
            is_late = number > TOP_LINES
            return f"{found[1]}{lines + 1 - number} from the end" if is_late else found[0]

        for path, lines in self._cut.items():  # noqa: B007
            message = re.sub(rf"({re.escape(str(path))}, line )(\d+)", from_end, message)
        return message

    def _latest(
        self, files: Mapping[str, Path], read: Callable[[Path, int], Part]
    ) -> dict[str, Part]:
        """`read` gives at least so many of a file's last samples, and one more if it has any."""
        parts, room, empty = dict[str, Part](), self.size, list[NoRowsError]()
        files = _without_aliases(files)
        for name in reversed(sorted(files, key=lambda name: _written_at(files[name]))):  # noqa: C413
            count = self.size if name == TEST else room
            if self.size and not count:
                self.bites = True
                continue
            try:
                parts[name] = self._last(read(files[name], count), count)
            except NoRowsError as error:  # as a new file is, before its first row
                empty.append(error)
                continue
            room -= len(parts[name]) if self.size and name != TEST else 0
        if empty and not parts.keys() - {TEST}:
            raise empty[0]
        self.notes += map(str, empty)
        return {name: parts[name] for name in files if name in parts}

    def _last(self, part: Part, count: int) -> Part:
        if not 0 < count < len(part):
            return part
        self.bites = True
        return part.only(np.arange(len(part)) >= len(part) - count)

    def _sheet(self, path: Path, how: Reading, count: int) -> Sheet:
        if path.suffix.lower() in PARQUET + WORKBOOKS + OTHER_WORKBOOKS or not path.is_file():
            return read_sheet(path, how, count and count + 1)
        if not count:
            check_size(path, MAX_BYTES)
        with os_errors(f"Cannot read {path}"), path.open("rb") as file:
            size = (stat := os.fstat(file.fileno())).st_size
            for doublings in itertools.count():  # a row may take several lines
                lines = count << doublings
                if (ends := _ends(file, size, lines)) != _ends(file, size, lines):
                    raise ConfigError(f"{path} was rewritten while it was being read.")
                sheet = self._parsed(path, stat, *_texts(ends, path), how)
                if not ends.top_lines or len(sheet) >= count or len(ends.data) >= MAX_BYTES:
                    break
        self.bites |= bool(ends.top_lines)
        return sheet

    def _parsed(self, path: Path, stat: os.stat_result, top: str, rest: str, how: Reading) -> Sheet:
        skipped = top.count("\n")
        text, _, last = (top + rest).rpartition("\n")
        if text and self.endings.counts(path, stat, text, last):
            text = f"{text}\n{last}"
        elif last.strip():
            self.notes.append(
                f"The last line of {path} may be half written, and waits for its end."
            )
        self._cut.pop(path, 0)
        if top:
            self._cut[path] = skipped + rest.count("\n") + bool(last)
        if not text.strip():
            raise NoRowsError(f"{path} has no whole line.")
        return read_lines(path, split_table(text + "\n", path), how, skipped)


def _without_aliases(files: Mapping[str, Path]) -> dict[str, Path]:
    """A link such as `current.csv` beside its file would have each row trained on twice."""
    names: dict[str, str] = {}
    for name, path in files.items():
        if name != TEST and (
            (real := os.path.realpath(path)) not in names or not path.is_symlink()
        ):
            names[real] = name
    kept = {TEST, *names.values()}
    return {name: path for name, path in files.items() if name in kept}


def _written_at(path: Path) -> int:
    with os_errors(f"Cannot read {path}"):
        return path.stat().st_mtime_ns


class _Ends(NamedTuple):
    data: bytes
    top_lines: int
    """How many of its lines stand before a middle that was left out, if one was."""
    line_end: bytes
    wide: str
    """The encoding, if its characters have more than one byte."""


def _ends(file: BinaryIO, size: int, count: int) -> _Ends:
    """Read a text's first lines, and its last with over `count` rows. With 0, read all."""
    head = os.pread(file.fileno(), min(size, _BLOCK), 0)
    wide = next((name for name in _WIDE if head.startswith("\ufeff".encode(name))), "")
    ends = (end.encode(wide or "ascii") for end in ("\n", "\r"))
    end = next((each for each in ends if each in head), b"\n")
    quote = '"'.encode(wide or "ascii")
    top = head[: _after(head, end, TOP_LINES, quote)]

    blocks, start, lines = list[bytes](), size, 0
    wanted = count + _MOST_QUOTED_LINES + 2 if count else size
    while start > len(top) and lines < wanted and size - start < MAX_BYTES:
        begin = max(len(top), (start - _BLOCK) // len(end) * len(end))
        blocks.append(os.pread(file.fileno(), start - begin, begin))
        start, lines = begin, lines + blocks[-1].count(end)
    rest = b"".join(reversed(blocks))
    if is_cut := start > len(top):
        # A row begins where an even number of quotes is left, up to the last line's end.
        rest = rest[_after(rest, end, 1, quote, rest.count(quote, 0, rest.rfind(end)) % 2) :]
    return _Ends(top + rest, top.count(end) * is_cut, end, wide)


def _texts(ends: _Ends, path: Path) -> tuple[str, str]:
    """Return the lines before the middle that was left out, if any, and the others."""
    data, top_lines, end, wide = ends
    if wide:
        text = codecs.getincrementaldecoder(wide)("replace").decode(data).removeprefix("\ufeff")
    else:  # half a character must not make another encoding of the whole file
        whole, mark, last = data.rpartition(end)
        text = decoded(whole + mark, path) + _last_line(last)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    *top, rest = text.split("\n", top_lines)
    return "".join(f"{line}\n" for line in top), rest


def _last_line(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _after(data: bytes, end: bytes, lines: int, quote: bytes, odd: int = 0) -> int:
    """Return the place after so many lines, or after a few more if that is within quotes."""
    places = (found.end() for found in re.finditer(re.escape(end), data))
    aligned = (place for place in places if not place % len(end))
    found = list(itertools.islice(aligned, lines + _MOST_QUOTED_LINES))
    later = found[lines - 1 :] or found[-1:] or [0]
    return next((place for place in later if data.count(quote, 0, place) % 2 == odd), later[0])
