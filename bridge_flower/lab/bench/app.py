"""A user's app in the engine, beside the time in its own functions and beside `flwr run`."""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bridge_flower.common import ConfigError
from bridge_flower.flower.bundled.launcher import federation, flwr_run
from bridge_flower.lab.bench.runs import COMMAND, by_turns
from bridge_flower.lab.bench.timing import Contests, Cost, timed
from bridge_flower.runtime.config.keys import DEMO, make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.runtime.simulate import run_in_process

NODES = 10


def bench_app(folder: Path | None, repeats: int) -> Contests:
    if folder is None:
        raise ConfigError("The suite app needs a Flower app. Give its folder with --app.")
    keys = DEMO | {"app": folder.absolute(), "nodes": NODES, "byzantine": 0, "eval-every": 1}
    for label, topology in (("on a star", "server"), ("on a graph", "complete")):
        _, *turns = (_split(keys | {"topology": topology}) for _ in range(1 + repeats))
        own, whole = map(statistics.median, zip(*turns, strict=True))
        yield f"bridge-t {label}", {"the app's own functions": Cost(own), "the run": Cost(whole)}
    arguments = [f"{k}={v}" for k, v in (keys | {"topology": "server", "algorithm": "dgd"}).items()]
    rivals = {
        "in process": lambda: Cost(timed(lambda: _in_process(arguments))),
        "flwr run": lambda: Cost(timed(lambda: _in_flower(folder))),
    }
    yield "The whole command, with no rule", by_turns(rivals, repeats)


def _split(keys: dict[str, Any]) -> tuple[float, float]:
    """Return the seconds of a run that are spent in the app, and all its seconds."""
    plan: Any = make_plan(make_config(keys))
    spent: list[float] = []

    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            spent.append(time.perf_counter() - started)
            return result

        return call

    server = plan.task.app.server
    server.clients.call = clocked(server.clients.call)
    for name in (
        "train_messages",
        "aggregate",
        "aggregate_screened",
        "evaluate_messages",
        "evaluate",
    ):
        setattr(server, name, clocked(getattr(server, name)))
    with tempfile.TemporaryDirectory() as out:
        summary = run_in_process(plan, folder=RunFolder(Path(out), brief=True)).summary
    return sum(spent), summary["seconds"]


def _in_process(arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as out:
        command = [*COMMAND, *arguments, f"out={out}", "--in-process"]
        subprocess.run(command, check=True, capture_output=True)


def _in_flower(folder: Path) -> None:
    with tempfile.TemporaryFile() as log:
        with flwr_run([str(folder.absolute()), *federation(NODES)], log) as flower:
            flower.wait()
        log.seek(0)
        if b"Traceback" in (text := log.read()):  # `flwr run` exits with 0 whatever happens
            raise RuntimeError(f"flwr run failed:\n{text[-2000:].decode(errors='replace')}")
