"""A hard time limit, for work that cannot be interrupted from within."""

import gc
import os
import signal
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import TypeVar

from bridge_flower.common import ConfigError

T = TypeVar("T")


def until(deadline: float, work: Iterator[T]) -> Iterator[T]:
    """Yield what `work` yields by a moment of `time.monotonic`, and raise what it raises.

    It runs in a fork of this process, which sees a large graph without copying it.
    """
    reader, writer = Pipe(duplex=False)
    with warnings.catch_warnings():  # should a thread's lock hang the fork, it is ended in time
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        try:
            _serve(work, writer, deadline)
        finally:
            os._exit(0)
    writer.close()
    try:
        while reader.poll(max(0, deadline - time.monotonic())):
            try:
                item = reader.recv()
            except (EOFError, OSError):
                if time.monotonic() < deadline:
                    raise ChildProcessError("The check was killed, perhaps for memory.") from None
                return
            if isinstance(item, StopIteration):
                return
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        reader.close()
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _serve(work: Iterator[T], writer: Connection, deadline: float) -> None:
    # It ends itself a little later, in case its parent is gone by then.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, max(0, deadline - time.monotonic()) + 1)
    gc.disable()  # or it would walk a networkx graph again and again as it grows
    try:
        for item in work:
            writer.send(item)
        writer.send(StopIteration())
    except ConfigError as error:
        writer.send(error)
    except Exception:
        writer.send(RuntimeError(traceback.format_exc()))
