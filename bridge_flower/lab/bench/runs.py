"""Whole runs, each in processes of its own. The times leave out the start of Flower and Ray."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import tomli_w

from bridge_flower.lab.bench.timing import Contests, Cost, timed
from bridge_flower.runtime.config.keys import DEMO, make_config
from bridge_flower.runtime.planning.make import make_plan, plan_without_data
from bridge_flower.runtime.results.folder import RunFolder

COMMAND = [sys.executable, "-c", "from bridge_flower.cli import main; main()", "run"]
MANY: dict[str, Any] = DEMO | {"nodes": 10_000, "topology": "random-regular", "degree": 20}
MANY |= {"rounds": 40, "eval-every": 40}
_LOOK_SECONDS = 1.0
"""Weighing a run takes a good part of a core, which its hosts would miss."""


def bench_hosts(data: dict[str, Any], repeats: int) -> Contests:
    linear = data | {"rounds": 1500}
    timed_run(linear | {"rounds": 1}, "--in-process")  # compiles the kernels, if need be
    rivals = {
        "in process": partial(timed_run, linear, "--in-process"),
        "flwr run": partial(timed_run, linear, "--flower"),
    }
    yield "The linear model, 1,500 rounds", by_turns(rivals, repeats)
    cnn = data | {"model": "cnn", "rounds": 60, "eval-every": 60}
    rivals = {
        "1 host": partial(timed_run, cnn, "--flower"),
        "2 hosts, relay": partial(timed_run, cnn | {"hosts": 2}),
        "2 hosts, direct": partial(timed_run, cnn | {"hosts": 2, "overlay": "direct"}),
    }
    yield "The CNN, 60 rounds", by_turns(rivals, repeats)


def bench_scale(data: dict[str, Any], repeats: int) -> Contests:
    yield (
        "A round in process",
        {f"{n:,} nodes": _round_of(data, n) for n in (10_000, 1000, 100_000)},
    )
    rivals = {
        f"hosts={n}": partial(timed_run, data | MANY | {"hosts": n}, "--flower", weigh=True)
        for n in (2, 1)
    }
    yield "flwr run, 10,000 nodes, 40 rounds", by_turns(rivals, repeats)


def _round_of(data: dict[str, Any], nodes: int) -> Cost:
    """Each node gets the samples of one of 10,000, so that its own work is the same at any size."""
    keys = data | MANY
    topology = plan_without_data(make_config(keys, {"nodes": nodes})).topology
    host = make_plan(make_config(keys)).with_members(topology).host(range(nodes))
    host.step({})
    return Cost(statistics.median(timed(partial(host.step, {})) for _ in range(3)))


def by_turns(rivals: Mapping[str, Callable[[], Cost]], repeats: int) -> dict[str, Cost]:
    """Return each one's median time, and the most memory that it was seen to take."""
    turns = [{name: rival() for name, rival in rivals.items()} for _ in range(repeats)]
    return {
        name: Cost(
            statistics.median(turn[name].seconds for turn in turns),
            total_bytes=max(turn[name].total_bytes or 0 for turn in turns) or None,
        )
        for name in rivals
    }


def timed_run(
    keys: dict[str, Any], *flags: str, weigh: bool = False, through: Sequence[str] = ()
) -> Cost:
    """`through` is a command that starts the run. Every process started from here is weighed."""
    make_plan(make_config(keys, {"nodes": 50}))  # says so in one line if the data is missing
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        config, out, peak = Path(scratch, "keys.toml"), Path(scratch, "out"), 0
        config.write_text(tomli_w.dumps(keys | {"out": str(out)}), encoding="utf-8")
        command = [*through, *COMMAND, str(config), *flags]
        with psutil.Popen(command, stdout=log, stderr=log) as process:
            while weigh and process.poll() is None:
                peak = max(peak, _memory_of_children())
                with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                    process.wait(_LOOK_SECONDS)
        if (summary := RunFolder(out).summary()).get("status") != "completed":
            log.seek(0)
            raise RuntimeError(f"A run failed:\n{log.read()[-2000:]}")
        return Cost(summary["seconds"], total_bytes=peak or None)


def _memory_of_children() -> int:
    """Count a page that several of them share once, where the system can."""
    total = 0
    for member in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            memory = member.memory_full_info()
            total += getattr(memory, "pss", memory.rss)
    return total
