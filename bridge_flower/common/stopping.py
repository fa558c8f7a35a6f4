"""Stopping on Ctrl-C or SIGTERM, even where Python loses the exception.

A signal handler raises in whatever code happens to be running. In a finaliser, or in a callback
from C, that exception is printed and dropped. So the handler also sets a flag, which every long
loop checks.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_received: list[int] = []


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """Within the block, SIGINT and SIGTERM raise `KeyboardInterrupt` and are remembered."""
    before = {number: signal.signal(number, _handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        _received.clear()


def raise_if_stopped() -> None:
    if _received:
        raise KeyboardInterrupt


def _handle(number: int, frame: object) -> None:
    _received.append(number)
    raise KeyboardInterrupt
