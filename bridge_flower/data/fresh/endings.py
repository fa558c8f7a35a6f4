"""Whether a text's last line is whole although it has no line end.

Many programs save a file so, but one that is still writing may have got to 3.1 of 3.14. The line
cannot tell which it is, so what is known of its writer decides.
"""

import hashlib
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import psutil

FIRST_STILL_SECONDS, STILL_SECONDS = 2.0, 60.0
"""A file is finished once it has been still for so long. A run's first reading waits for that."""
LOG_STILL_SECONDS = 86_400.0
"""And a log after so long: a file that has had a last line end, or whose last line has gone on.
Its writer may be another user's or another machine's, and hold half a row in a buffer for hours."""
_BUFFER = 4096
"""Buffers are multiples of this, so a file of such a size was most likely cut, maybe by a crash."""
_LOG = ""


@dataclass
class Endings:
    """Serves for one reading."""

    before: Mapping[str, str] | None
    """By a file's name, `_LOG` or the mark of its unended line that counted. None at first."""
    now: dict[str, str] = field(default_factory=dict)
    """The same, for the next reading."""
    waits: bool = False
    """Whether a line was left out that may come to count although its file stays as it is."""

    def counts(self, path: Path, stat: os.stat_result, text: str, last: str) -> bool:
        """`last` follows the line end after `text`. `stat` is from before they were read."""
        was = (self.before or {}).get(path.name)
        if not last.strip():
            self.now[path.name] = _LOG
            return False
        if was and was != _mark(last) and _has_gone_on(was, [*text.split("\n"), last]):
            was = _LOG
        if counts := was == _mark(last) or self._is_finished(path, stat, is_log=was == _LOG):
            was = _mark(last)
        if was is not None:
            self.now[path.name] = was
        return counts

    def _is_finished(self, path: Path, stat: os.stat_result, is_log: bool) -> bool:
        if not stat.st_size % _BUFFER:
            return False
        age = max(0.0, time.time() - min(stat.st_mtime, stat.st_ctime))  # a copy's may lie ahead
        if self.before is None:
            time.sleep(max(0.0, FIRST_STILL_SECONDS - age))
            is_still = path.stat().st_mtime_ns == stat.st_mtime_ns
        else:
            is_still = age >= (LOG_STILL_SECONDS if is_log else STILL_SECONDS)
        is_finished = is_still and str(path.resolve()) not in self._being_written
        self.waits |= not is_finished
        return is_finished

    @cached_property
    def _being_written(self) -> set[str]:
        """The files that are open for writing, in those processes that we may look into."""
        found = (each.info["open_files"] or () for each in psutil.process_iter(["open_files"]))
        return {file.path for files in found for file in files if getattr(file, "mode", "w") != "r"}


def _mark(line: str) -> str:
    """It is stored, so it must not show the row."""
    return f"{len(line)} {hashlib.sha256(line.encode()).hexdigest()[:16]}"


def _has_gone_on(mark: str, lines: list[str]) -> bool:
    """Say whether the line with this mark is now only the start of a longer one."""
    size = int(mark.split()[0])
    return min((len(line) for line in lines if _mark(line[:size]) == mark), default=0) > size
