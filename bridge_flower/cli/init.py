"""`bridge-flower init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from bridge_flower.cli.arguments import Assignments


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    assignments: Assignments = None,
) -> None:
    """Write a small Flower app, in which to put your own model, loss and data.

    With dataset=FILE.csv label=COLUMN it learns from your file, and otherwise from an example.
    """
    from bridge_flower.lab.starter import TASK_FILE, write_starter
    from bridge_flower.runtime.config.reading import parse_assignments

    description = write_starter(folder.expanduser(), parse_assignments(assignments or []))
    app, out = (shlex.quote(str(path)) for path in (folder, folder / "first-run"))
    print(description)
    print(f"The model is in {folder / TASK_FILE}, and the keys in {folder / 'pyproject.toml'}.")
    print(f"Next:\n  bridge-flower run {app} out={out}\n  bridge-flower report {out}")
