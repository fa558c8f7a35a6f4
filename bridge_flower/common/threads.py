"""Threads for compiled calls and NumPy's products. No result depends on how many there are."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Outcome = TypeVar("Outcome")

_WORTH_A_THREAD = 8_000_000
"""Values to read. With fewer, starting the thread takes a good part of the time that it saves."""
_RUNS_PER_THREAD = 8


def thread_count() -> int:
    """Return `OMP_NUM_THREADS`, which Ray sets to a worker's share, or else the usable cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(asked) if asked.isdecimal() and int(asked) else cores()


def threads_for(calls: int, values: int) -> int:
    """Return how many threads would share so many calls, which together read so many values."""
    most = min(calls, values // _WORTH_A_THREAD)
    return min(most, thread_count()) if most > 1 else 1


def run_in_threads(calls: Sequence[Callable[[], Outcome]], values: int) -> Iterator[Outcome]:
    """Yield the results, in order, of some calls that together read so many values."""
    if (threads := threads_for(len(calls), values)) == 1:
        yield from (call() for call in calls)
        return
    size = max(1, len(calls) // (threads * _RUNS_PER_THREAD))
    runs = [calls[start : start + size] for start in range(0, len(calls), size)]
    # The threads end with the work, so that a process may fork at any time.
    with ThreadPoolExecutor(threads) as pool:
        for results in pool.map(lambda run: [call() for call in run], runs):
            yield from results


@cache
def cores() -> int:
    """Return how many cores this process may use, within its container's quota."""
    import joblib  # slow to import, and small models never ask

    return int(joblib.cpu_count())


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_thread() -> Iterator[None]:
    """The last bits of a product of matrices depend on how many threads share it."""
    with _blas().limit(limits=1):
        yield
