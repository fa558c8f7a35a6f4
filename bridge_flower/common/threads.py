"""Running compiled calls on several cores. No result depends on how many there are."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

Outcome = TypeVar("Outcome")

_WORTH_A_THREAD = 8_000_000
"""Values to read. With fewer, starting the thread takes a good part of the time that it saves."""
_RUNS_PER_THREAD = 8
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]
"""Where versions 2 and 1 of cgroups keep the CPU time allowed, and the period that it is for."""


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
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # no such cgroup, or a quota of "max"
            quota, period = map(int, " ".join((_CGROUP / f).read_text() for f in files).split())
            if quota > 0:
                return min(allowed, math.ceil(quota / period))
    return allowed
