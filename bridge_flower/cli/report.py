"""`bridge-flower report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from bridge_flower.cli.exits import plain_errors
from bridge_flower.common import ConfigError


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
    # Imported here so that --help need not wait for them.
    from bridge_flower.lab.report.baselines import add_baselines
    from bridge_flower.lab.report.page import FIGURES, MARKDOWN, PAGE, claim, write_report
    from bridge_flower.lab.report.study import read_study

    out = out or folder / "report"
    with plain_errors():
        study = read_study(folder)
        try:
            claim(out)
            if no_baselines:
                for run in study.runs:
                    run.baselines.clear()
            elif not study.is_sweep:
                add_baselines(study, out / "baselines", _announce)
            write_report(study, out)
        except OSError as error:
            raise ConfigError(
                f"Cannot write the report to {out} ({error.strerror}). Choose another --out."
            ) from None
    for note in dict.fromkeys(study.notes):
        print(f"Warning: {note}", file=sys.stderr)
    for finding in study.findings[:1]:
        print(finding)
    for label, name in (("Page", PAGE), ("Figures", FIGURES), ("Tables", MARKDOWN)):
        print(f"{label:<10} {out / name}")


def _announce(baseline: str) -> None:
    print(f"Running a baseline: {baseline}. --no-baselines skips it.", file=sys.stderr)
