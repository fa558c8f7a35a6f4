"""`bridge-flower status`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bridge_flower.cli.exits import FAILED
from bridge_flower.cli.terminal import print_table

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
) -> None:
    """Ask a federation's peers how they are.

    The exit code is 0 if all is well, 4 if there is a problem, 1 if no peer answers, and 2 for
    invalid input.
    """
    from bridge_flower.devices.fleet.operator import Fleet
    from bridge_flower.lab.watch.problems import problems_in
    from bridge_flower.lab.watch.survey import Survey

    survey = Survey.take(Fleet.open(federation, certs_or_default(certs, insecure), insecure))
    problems = problems_in(survey)
    well = not any(problem.serious for problem in problems)
    if as_json:
        document = {"format": FORMAT, "well": well, **vars(survey), "problems": problems}
        print(json.dumps(document, default=vars, allow_nan=False, indent=2))
    else:
        _print(survey, problems)
    if not well:
        raise typer.Exit(TROUBLED if survey.answering else FAILED)


def certs_or_default(certs: str, insecure: bool) -> str:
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
