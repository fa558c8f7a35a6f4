"""`bridge-flower run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from bridge_flower.cli.exits import DIVERGED, FAILED, plain_errors, stop


def run(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[CONFIG.toml] [KEY=VALUE ...]")
    ] = None,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Skip Flower: one host, in this process.")
    ] = False,
    keys: Annotated[bool, typer.Option("--keys", help="List the keys, and stop.")] = False,
) -> None:
    """Run a simulation, and write its results to a new folder.

    Exits with 0 if it completed, 1 if it failed, 2 on bad input, 3 if it diverged, and 130 if it
    was interrupted.
    """
    # Imported here so that --help need not wait for them.
    from bridge_flower.cli import display

    if keys:
        display.list_keys()
        return
    with plain_errors():
        summary = _simulate(arguments or [], in_process)
    if summary["status"] != "completed":
        stop(
            f"Error: {summary['message']}", DIVERGED if summary["status"] == "diverged" else FAILED
        )


def _simulate(arguments: list[str], in_process: bool) -> dict[str, Any]:
    from bridge_flower.cli import display
    from bridge_flower.flower.launcher import run_in_flower
    from bridge_flower.runtime.config import make_config
    from bridge_flower.runtime.config_text import parse_assignments, read_keys
    from bridge_flower.runtime.plan import make_plan
    from bridge_flower.runtime.results import RunFolder
    from bridge_flower.runtime.run import InProcess
    from bridge_flower.runtime.run import run as run_plan

    from_file = {}
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        from_file, arguments = read_keys(Path(arguments[0])), arguments[1:]
    plan = make_plan(make_config(from_file, parse_assignments(arguments)))
    engine = InProcess(plan) if in_process else None
    folder = RunFolder.make(plan.config)
    with display.progress(plan, "Starting" if in_process else "Starting Flower") as watch:
        if engine:
            summary = run_plan(plan, engine, folder, watch).summary
        else:
            summary = run_in_flower(plan, folder, watch)
    display.summarise(plan, summary, folder.path)
    return summary
