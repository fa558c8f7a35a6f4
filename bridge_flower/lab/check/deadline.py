"""A hard time limit, for work that cannot be interrupted from within."""

import gc
import multiprocessing
import signal
import time
import traceback
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import TypeVar

from bridge_flower.common import ConfigError

T = TypeVar("T")


def until(deadline: float, work: Iterator[T]) -> Iterator[T]:
    """Yield what `work` yields by a moment of `time.monotonic`, and raise what it raises.

    It runs in a fork of this process, which sees a large graph without copying it.
    """
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(work, writer, deadline))
    # A pool's worker may start no child, lest it be left behind. This one ends itself.
    parent = multiprocessing.current_process()
    was_daemon, parent.daemon = parent.daemon, False
    # Should a thread's lock hang the fork, it is ended in time.
    with writer, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    parent.daemon = was_daemon
    try:
        while reader.poll(max(0, deadline - time.monotonic())):
            if isinstance(item := reader.recv(), StopIteration):
                return
            if isinstance(item, Exception):
                raise item
            yield item
    except (EOFError, OSError):
        if time.monotonic() < deadline:
            raise ChildProcessError("The check was killed, perhaps for memory.") from None
    finally:
        reader.close()
        child.kill()
        child.join()


def _serve(work: Iterator[T], writer: Connection, deadline: float) -> None:
    # It ends itself a little later, in case its parent is gone by then.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, max(0, deadline - time.monotonic()) + 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    gc.disable()  # or it would walk a networkx graph again and again as it grows
    try:
        for item in work:
            writer.send(item)
        writer.send(StopIteration())
    except ConfigError as error:
        writer.send(error)
    except Exception:
        writer.send(RuntimeError(traceback.format_exc()))
