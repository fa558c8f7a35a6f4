"""Whole runs, each in processes of its own. The times leave out the start of Flower and Ray."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import tomli_w

from bridge_flower.lab.bench.host import parts_of_a_round
from bridge_flower.lab.bench.timing import Contests, Cost
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.results.folder import RunFolder

COMMAND = [sys.executable, "-c", "from bridge_flower.cli import main; main()", "run"]
_LOOK_SECONDS = 1.0
"""Weighing a run takes a good part of a core, which its hosts would miss."""


def bench_hosts(data: dict[str, Any], repeats: int) -> Contests:
    linear = data | {"rounds": 1500}
    _run(linear | {"rounds": 1}, "--in-process")  # compiles the kernels, if need be
    rivals = {
        "in process": partial(_run, linear, "--in-process"),
        "flwr run": partial(_run, linear),
    }
    yield "The linear model, 1,500 rounds", by_turns(rivals, repeats)
    cnn = data | {"model": "cnn", "rounds": 60, "eval-every": 60}
    rivals = {
        "1 host": partial(_run, cnn),
        "2 hosts, relay": partial(_run, cnn | {"hosts": 2}),
        "2 hosts, direct": partial(_run, cnn | {"hosts": 2, "overlay": "direct"}),
    }
    yield "The CNN, 60 rounds", by_turns(rivals, repeats)


def bench_scale(data: dict[str, Any]) -> Contests:
    shape = {"topology": "random-regular", "degree": 20, "rounds": 40, "eval-every": 40}
    sizes = {f"{nodes:,} nodes": data | shape | {"nodes": nodes} for nodes in (1000, 10_000)}
    parts = {n: parts_of_a_round(make_plan(make_config(keys)), 5) for n, keys in sizes.items()}
    yield "A round in process", {name: costs["the whole round"] for name, costs in parts.items()}
    for hosts in (1, 2):
        runs = {name: _run(keys | {"hosts": hosts}, weigh=True) for name, keys in sizes.items()}
        yield f"flwr run, 40 rounds, hosts={hosts}", runs


def by_turns(rivals: Mapping[str, Callable[[], Cost]], repeats: int) -> dict[str, Cost]:
    turns = [{name: rival().seconds for name, rival in rivals.items()} for _ in range(repeats)]
    return {name: Cost(statistics.median(turn[name] for turn in turns)) for name in rivals}


def _run(keys: dict[str, Any], *flags: str, weigh: bool = False) -> Cost:
    make_plan(make_config(keys, {"nodes": 50}))  # says so in one line if the data is missing
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        config, out, peak = Path(scratch, "keys.toml"), Path(scratch, "out"), 0
        config.write_text(tomli_w.dumps(keys | {"out": str(out)}), encoding="utf-8")
        with psutil.Popen([*COMMAND, str(config), *flags], stdout=log, stderr=log) as process:
            while weigh and process.poll() is None:
                peak = max(peak, _memory_of(process))
                with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                    process.wait(_LOOK_SECONDS)
        if (summary := RunFolder(out).summary()).get("status") != "completed":
            log.seek(0)
            raise RuntimeError(f"A run failed:\n{log.read()[-2000:]}")
        return Cost(summary["seconds"], total_bytes=peak or None)


def _memory_of(process: psutil.Process) -> int:
    """Count a page that several of its descendants share once, where the system can."""
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                memory = member.memory_full_info()
                total += getattr(memory, "pss", memory.rss)
    return total
