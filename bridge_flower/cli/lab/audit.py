"""`bridge-flower audit`."""

import math
import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from bridge_flower.cli.arguments import Assignments, Cluster
from bridge_flower.cli.exits import FAILED, stop
from bridge_flower.common import ConfigError

BELOW_THRESHOLD = 4


def audit(
    path: Annotated[Path, typer.Argument(metavar="PATH")],
    assignments: Assignments = None,
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Search every attack's scales, in hundreds of runs.")
    ] = False,
    budget: Annotated[
        float | None,
        typer.Option(metavar="MINUTES", help="Stop after this time, with the advice so far."),
    ] = None,
    fail_under: Annotated[
        float | None,
        typer.Option(metavar="X", help="Exit with 4 if an attack takes the app as it is below X."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The audit's folder; runs/audit-APP.")
    ] = None,
    address: Cluster = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Runs at once; one per core or GPU.")
    ] = None,
) -> None:
    """Find out whether your Flower app can be poisoned, and which lines defend it.

    PATH is the app's folder. The keys are nodes (10), byzantine (a fifth of them), b, metric,
    app-config, node-config, rounds, seed, and a backdoor's trigger and target. It trains the app at
    most 30 times, and keeps its page up to date. The same command again runs only what is missing.

    Exits with 0 once it has written its page, 1 if a run failed, 2 on bad input, 4 if the app does
    not pass --fail-under, and 130 if it was interrupted.
    """
    started = time.monotonic()
    from bridge_flower.cli.lab import audit_display
    from bridge_flower.lab.audit.driver import Audit, RunFailedError
    from bridge_flower.lab.audit.page import publish
    from bridge_flower.lab.audit.subject import Subject
    from bridge_flower.lab.sweep.cluster import check_address
    from bridge_flower.lab.sweep.folder import SweepFolder

    _check_options(budget, fail_under)
    subject = Subject.load(path, assignments or [])
    folder = SweepFolder(out or Path("runs", f"audit-{subject.task.project.folder.name}"))
    audit_display.introduce(subject)
    with folder.claimed():
        work = Audit(subject, folder, thorough, fail_under)
        if work.wanted():
            if address:
                check_address(address)
            round, run = subject.time_round()
            deadline = started + 60 * (budget or math.inf)
            try:
                with audit_display.progress(work, round, run, jobs, address, budget) as show:
                    work.run(address, jobs, deadline, run, show, partial(publish, work))
            except KeyboardInterrupt:
                if document := publish(work):
                    audit_display.summarise(document, folder.path)
                raise
            except RunFailedError as error:
                stop(f"Error: A run failed. {error} The same command tries again.", FAILED)
        work.list_runs()
        document = publish(work)
    assert document  # the clean run is made whatever the budget
    audit_display.summarise(document, folder.path)
    if fail_under is not None:
        _check_threshold(document, fail_under)


def _check_options(budget: float | None, fail_under: float | None) -> None:
    if budget is not None and not budget > 0:
        raise ConfigError(f"--budget {budget:g} is not valid. Give a number of minutes above 0.")
    if fail_under is not None and not math.isfinite(fail_under):
        raise ConfigError(f"--fail-under {fail_under} is not valid. Give a score, such as 0.9.")


def _check_threshold(document: dict[str, Any], threshold: float) -> None:
    """Only the app as it is counts, since that is what would be deployed."""
    unchanged = document["defences"][0]
    worst, failed = unchanged["worst"], f"Failed --fail-under {threshold:g}:"
    if worst["score"] is None:
        stop(f"{failed} the app crashes under {worst['attack']}.", BELOW_THRESHOLD)
    found = f"the worst case of the app as it is, in {document['metric']}, is {worst['score']:.4g}"
    if worst["score"] < threshold:
        stop(f"{failed} {found}.", BELOW_THRESHOLD)
    if not unchanged["complete"]:
        stop(f"{failed} the budget ended before every attack was tried.", BELOW_THRESHOLD)
    print(f"Passed --fail-under {threshold:g}: {found}.")
