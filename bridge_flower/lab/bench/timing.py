"""Timing rivals side by side."""

import os
import signal
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
from threadpoolctl import threadpool_limits

from bridge_flower.common import ConfigError
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.make import make_plan

OURS = "bridge-flower"

SLOW, PATIENCE = 5.0, 20.0
"""Seconds beyond which a rival's call is not repeated, and is stopped."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    extra_bytes: int | None = None
    """The peak of what one call allocates through Python and NumPy, its result included."""
    stopped: bool = False
    """Whether it would have taken longer."""
    total_bytes: int | None = None
    """The peak of the memory of all its processes."""


Contests = Iterator[tuple[str, dict[str, Cost]]]
"""The name of each, and what each rival costs. The others are set against the first."""


class _OutOfTimeError(Exception):
    pass


def race(rivals: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, Cost]:
    """Return each one's median time, and its memory.

    They take turns, so that a change in the machine's load falls on all of them. Ours is called
    once beforehand, to pay for compiling. The others' first call counts only if it is slow.
    """
    rivals[OURS]()
    costs = {name: _first(rival) for name, rival in rivals.items() if name != OURS}
    quick = [name for name in rivals if name == OURS or costs[name].seconds < SLOW]
    # What torch allocates is not traced.
    peaks = {name: None if "torch" in name else _peak(rivals[name]) for name in quick}
    turns = [{name: timed(rivals[name]) for name in quick} for _ in range(repeats)]
    costs |= {n: Cost(statistics.median(turn[n] for turn in turns), peaks[n]) for n in quick}
    return {name: costs[name] for name in rivals}


def later_rounds(
    steps: Mapping[str, Callable[[], object]], early: int, counted: int
) -> dict[str, Cost]:
    """Let the rivals take turns, and return each one's mean time after the `early` rounds."""
    turns = [{name: timed(step) for name, step in steps.items()} for _ in range(early + counted)]
    return {name: Cost(statistics.mean(turn[name] for turn in turns[early:])) for name in steps}


def host_of(*keys: Mapping[str, Any]) -> Host:
    plan = make_plan(make_config(*keys))
    return plan.host(plan.nodes)


def timed(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    """Give our kernels, NumPy, torch and any process that is started the same number."""
    import scipy.linalg  # noqa: F401  (a library is limited only if it is loaded)
    import torch

    before, torch_before = os.environ.get("OMP_NUM_THREADS"), torch.get_num_threads()
    os.environ["OMP_NUM_THREADS"] = str(count)
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count):
            yield
    finally:
        torch.set_num_threads(torch_before)
        del os.environ["OMP_NUM_THREADS"]
        os.environ |= {} if before is None else {"OMP_NUM_THREADS": before}


def check_memory(needed: int) -> None:
    if needed > (free := psutil.virtual_memory().available):
        raise ConfigError(
            f"This benchmark needs {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} are "
            "free. Use fewer neighbours or parameters."
        )


def _first(call: Callable[[], object]) -> Cost:
    def stop(*_: object) -> None:
        raise _OutOfTimeError

    handler = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, PATIENCE)
    try:
        return Cost(timed(call))
    except _OutOfTimeError:
        return Cost(PATIENCE, stopped=True)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


def _peak(call: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
