"""Timing rivals side by side."""

import statistics
import time
import tracemalloc
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import psutil
from threadpoolctl import threadpool_limits

from bridge_flower.common import ConfigError

OURS = "bridge-flower"


@dataclass(frozen=True)
class Cost:
    seconds: float
    extra_bytes: int | None = None
    """The peak of what one call allocates through Python and NumPy, its result included."""


def race(rivals: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, Cost]:
    """Return each one's median time on one thread, and its memory.

    They take turns, so that a change in the machine's load falls on all of them. Ours is called
    once beforehand, to pay for compiling; the call that measures memory warms up the others.
    """
    rivals[OURS]()
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    with threadpool_limits(1):
        peaks = {name: _peak(rival) for name, rival in rivals.items()}
        for _ in range(repeats):
            for name, rival in rivals.items():
                started = time.perf_counter()
                rival()
                seconds[name].append(time.perf_counter() - started)
    return {name: Cost(statistics.median(seconds[name]), peaks[name]) for name in rivals}


def check_memory(needed: int) -> None:
    if needed > (free := psutil.virtual_memory().available):
        raise ConfigError(
            f"This benchmark needs {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} are "
            "free. Use fewer neighbours or parameters."
        )


def _peak(call: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
