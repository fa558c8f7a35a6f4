"""`bridge-flower check`."""

import itertools
import json
import os
import time
from pathlib import Path
from typing import Annotated

import psutil
import typer

from bridge_flower.cli.arguments import ConfigArguments, config_in
from bridge_flower.cli.exits import stop

_EXITS = {"holds": 0, "fails": 1, "unknown": 3}


def check(
    arguments: ConfigArguments = None,
    time_limit: Annotated[
        float, typer.Option(metavar="SECONDS", help="For everything, the picture included.")
    ] = 10.0,
    picture: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="A new .png, .svg or .pdf file.  [default: check.png]"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the answer as JSON.")] = False,
) -> None:
    """Say whether a run's graph tolerates b faulty nodes, and draw it.

    Exits with 0 if BRIDGE's connectivity condition holds, 1 if it fails, 2 on bad input, 3 if
    that is unknown, and 130 if it was interrupted.
    """
    from bridge_flower.lab.check.verdict import check_config, deadline_for

    deadline = deadline_for(time_limit, time.time() - psutil.Process().create_time())
    try:
        report = check_config(config_in(arguments), None, deadline, picture or _free_name())
    except ChildProcessError as error:
        stop(f"Error: {error}", _EXITS["unknown"])
    print(json.dumps(report.as_dict()) if as_json else report)
    raise typer.Exit(_EXITS[report.verdict])


def _free_name() -> Path:
    names = (f"check-{count}.png" if count > 1 else "check.png" for count in itertools.count(1))
    return Path(next(name for name in names if not os.path.lexists(name)))
