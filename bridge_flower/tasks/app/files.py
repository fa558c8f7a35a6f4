"""The files in which a client keeps its state, outside the reach of a run and its checkpoints."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

_read: ContextVar[dict[Path, int] | None] = ContextVar("read", default=None)
"""Each file that has been opened for reading, and when it had last been written by then."""


@contextmanager
def watching_files(rewritten: list[Path]) -> Iterator[None]:
    """Add to the list what the block reads, and then writes anew."""
    _listen()
    token = _read.set(read := dict[Path, int]())
    try:
        yield
    finally:
        _read.reset(token)
    for file, written in read.items():
        with suppress(OSError):
            if file.is_file() and file.stat().st_mtime_ns != written and file.suffix != ".pyc":
                rewritten.append(file.resolve())


@cache
def _listen() -> None:
    """Python cannot remove such a hook again."""
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (read := _read.get()) is not None and not arguments[2] & os.O_WRONLY:
        with suppress(OSError, TypeError, ValueError):  # it is missing, or is no path
            file = Path(arguments[0]).absolute()
            read.setdefault(file, file.stat().st_mtime_ns)
