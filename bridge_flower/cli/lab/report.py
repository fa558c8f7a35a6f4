"""`bridge-flower report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from bridge_flower.cli.terminal import print_fields, warn
from bridge_flower.common import os_errors


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The report's folder; DIR/report.")
    ] = None,
    no_baselines: Annotated[
        bool, typer.Option("--no-baselines", help="Leave out the two fault-free baselines.")
    ] = False,
) -> None:
    """Write a page, figures and tables from the folder of a run or a sweep."""
    from bridge_flower.lab.report.baselines import add_baselines
    from bridge_flower.lab.report.page import FIGURES, MARKDOWN, PAGE, claim, write_report
    from bridge_flower.lab.report.study import read_study

    out = out or folder / "report"
    study = read_study(folder)
    with os_errors(f"Cannot write the report to {out}", "Choose another --out."):
        claim(out)
        if no_baselines:
            for run in study.runs:
                run.baselines.clear()
        elif not study.is_sweep:
            add_baselines(study, out / "baselines", _announce)
        write_report(study, out)
    warn(dict.fromkeys(study.notes))
    for finding in study.findings[:1]:
        print(finding)
    print_fields({"Page": out / PAGE, "Figures": out / FIGURES, "Tables": out / MARKDOWN})


def _announce(baseline: str) -> None:
    print(f"Running a baseline: {baseline}. --no-baselines skips it.", file=sys.stderr)
