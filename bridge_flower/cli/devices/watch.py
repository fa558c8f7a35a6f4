"""`bridge-flower status` and `watch`."""

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bridge_flower.cli.exits import FAILED
from bridge_flower.cli.terminal import print_table
from bridge_flower.common import ConfigError
from bridge_flower.common.stopping import raise_if_stopped

if TYPE_CHECKING:
    from bridge_flower.lab.watch.problems import Problem
    from bridge_flower.lab.watch.survey import Survey

FORMAT = 1
"""The version of the JSON."""
TROUBLED = 4
_MOST_PROBLEMS = 40

Certs = Annotated[
    str,
    typer.Option(
        metavar="DIR",
        help="The folder of `bridge-flower certs`, or its watcher folder; certs by default.",
        show_default=False,
    ),
]
Insecure = Annotated[bool, typer.Option("--insecure", help="For peers that run in plaintext.")]


def status(
    federation: Annotated[Path, typer.Argument(metavar="FEDERATION.toml")],
    certs: Certs = "",
    insecure: Insecure = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and no table.")] = False,
    accept: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NODE",
            help="A node whose data you have checked, so that `unusual` is only a note.",
        ),
    ] = None,
) -> None:
    """Ask a federation's peers how they are.

    The exit code is 0 if all is well, 4 if there is a problem, 1 if no peer answers, and 2 for
    invalid input.
    """
    from bridge_flower.devices.fleet.operator import Fleet
    from bridge_flower.lab.watch.problems import problems_in
    from bridge_flower.lab.watch.survey import Survey

    survey = Survey.take(Fleet.open(federation, _certs_or_default(certs, insecure), insecure))
    if strangers := set(accept or ()) - {peer.name for peer in survey.peers}:
        raise ConfigError(f"--accept names {min(strangers)!r}, which is not a member.")
    problems = problems_in(survey, accept or ())
    well = not any(problem.serious for problem in problems)
    if as_json:
        document = {"format": FORMAT, "well": well, **vars(survey), "problems": problems}
        print(json.dumps(document, default=vars, allow_nan=False, indent=2))
    else:
        _print(survey, problems)
    if not well:
        raise typer.Exit(TROUBLED if survey.answering else FAILED)


def _certs_or_default(certs: str, insecure: bool) -> str:
    return certs or ("" if insecure else "certs")


def _print(survey: "Survey", problems: list["Problem"]) -> None:
    from bridge_flower.lab.text import shown

    answering = f"{len(survey.answering)} of {len(survey.peers)} peers answer"
    print(f"Run {shown(survey.run, 60)}, roster {survey.roster}: {answering}.\n")
    print_table(survey.table(), width=1000)  # so wide that no cell is cut or wrapped
    lines = [problem.text for problem in problems[:_MOST_PROBLEMS]]
    if (more := len(problems) - _MOST_PROBLEMS) > 0:
        lines.append(f"And {more:,} more, which --json lists.")
    if not any(problem.serious for problem in problems):
        lines.append("All is well.")
    print("", *lines, sep="\n")


def watch(
    source: Annotated[Path, typer.Argument(metavar="FEDERATION.toml|RUN_FOLDER")],
    certs: Certs = "",
    insecure: Insecure = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8765,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", help="The pause between two looks.")
    ] = 2.0,
) -> None:
    """Serve a live page of a federation, or of a run's folder, to this machine only."""
    from bridge_flower.lab.watch.server import serving_page

    if not 0.1 <= interval <= 3600:
        raise ConfigError(f"--interval must be from 0.1 to 3600 seconds, not {interval}.")
    if not (source := source.expanduser()).exists():
        raise ConfigError(f"{source} does not exist. Give a federation file or a run's folder.")
    if not source.is_dir():
        from bridge_flower.lab.watch.federation import FederationFollower

        look = FederationFollower(source, _certs_or_default(certs, insecure), insecure).view
    elif certs or insecure:
        raise ConfigError(f"{source} is a folder, which needs neither --certs nor --insecure.")
    else:
        from bridge_flower.lab.watch.run import RunFollower

        look = RunFollower(source).view
    with serving_page(port) as server:
        url = f"http://127.0.0.1:{server.server_port}/"
        print(f"Open {url} in a browser. Ctrl-C stops it.", flush=True)
        while True:
            server.show(look())
            raise_if_stopped()
            time.sleep(interval)
