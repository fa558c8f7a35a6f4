"""A thread that notices when a peer's files change, and has another process read them.

In the peer's own process, parsing would hold up its rounds, and a parser's crash would end it.
"""

import hashlib
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from bridge_flower.data.fresh.holdout import Holdout
from bridge_flower.data.fresh.source import Intake, Source

LOOK_SECONDS = 1.0
"""Files are read once they are the same in two looks."""
RESTLESS_SECONDS, RETRY_SECONDS = 10.0, 60.0
"""Those that never rest are read after so long, and those not read whole again after so long."""
_SHARE_OF_TIME, _ALLOWANCE = 0.1, 10.0
"""Looking and reading take no more than this share of a core, after their first seconds."""
_LONGEST_GOODBYE = 5.0
"""The thread may hang on a disk."""
_READER = "from bridge_flower.data.fresh.source import answer; answer()"


class Stamp(NamedTuple):
    digest: bytes
    written_at: float
    """Of the newest file."""


def stamp_of(source: Source) -> Stamp:
    digest, newest = hashlib.sha256(repr(source.schema and source.schema.added).encode()), 0.0
    is_deep = source.schema and source.schema.kind == "images"
    paths = [str(source.path)]
    while paths:
        with suppress(OSError):
            if (path := Path(paths.pop())).is_file():
                stat = path.stat()
                digest.update(repr((path, stat.st_ino, stat.st_size, stat.st_ctime_ns)).encode())
                newest = max(newest, stat.st_mtime)
            elif is_deep or path == source.path:
                paths += sorted(entry.path for entry in os.scandir(path) if entry.name[0] != ".")
    return Stamp(digest.digest(), min(newest, time.time()))


def _cpu_seconds() -> float:
    return time.thread_time() + os.times().children_user + os.times().children_system


class Watcher:
    """`wanted` says what to read now. `found` is given each result, or why there is none.

    `chore` is done after each look.
    """

    def __init__(
        self,
        known: Stamp,
        wanted: Callable[[], tuple[Source, Holdout]],
        found: Callable[[Source, Intake | str], None],
        chore: Callable[[], None],
    ) -> None:
        self._known, self._wanted, self._found, self._chore = known, wanted, found, chore
        self._thread = threading.Thread(target=self._watch, name="data", daemon=True)
        self._stopped, self._lock = threading.Event(), threading.Lock()
        self._reader: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._stopped.set()
            if self._reader:
                self._reader.kill()
        self._thread.join(_LONGEST_GOODBYE)

    def _watch(self) -> None:
        last, calm_at, free_at, retry_at = self._known, time.monotonic(), 0.0, float("inf")
        while not self._stopped.wait(max(LOOK_SECONDS, free_at - time.monotonic())):
            began, (source, holdout) = time.monotonic(), self._wanted()
            used, stamp = _cpu_seconds(), stamp_of(source)
            if stamp.digest == self._known.digest and began < retry_at:
                calm_at = began
            elif stamp.digest == last.digest or began > calm_at + RESTLESS_SECONDS:
                found = self._read(source, holdout)
                if self._stopped.is_set():  # which has broken the reading off
                    return
                self._known, calm_at = stamp, time.monotonic()
                is_whole = not (isinstance(found, str) or found.waits)
                retry_at = float("inf") if is_whole else calm_at + RETRY_SECONDS
                self._found(source, found)
                del found
            self._chore()
            last, spent = stamp, _cpu_seconds() - used
            free_at = max(free_at, began - _ALLOWANCE / _SHARE_OF_TIME) + spent / _SHARE_OF_TIME

    def _read(self, source: Source, holdout: Holdout) -> Intake | str:
        """Only this peer and its own child are on the pipes, so they may pickle."""
        paths = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"}
        try:
            with self._lock:
                if self._stopped.is_set():
                    return "The peer is ending."
                self._reader = reader = subprocess.Popen(
                    [sys.executable, "-P", "-c", _READER],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | paths,
                )
            with reader:
                assert reader.stdin
                assert reader.stdout
                pickle.dump((source, holdout), reader.stdin)
                reader.stdin.close()
                found: Intake | str = pickle.load(reader.stdout)
                return found
        except Exception as error:  # nothing may end the thread
            return f"The reading of {source.path} broke off ({error!r:.80}). Try a lower --window."
