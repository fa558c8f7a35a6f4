"""What a run shows in the terminal."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from bridge_flower.cli.terminal import print_fields, print_table, progress_bar, warn
from bridge_flower.lab.table import Table
from bridge_flower.privacy.accounting import PRIVACY, described_spending
from bridge_flower.runtime.config.keys import FIELDS
from bridge_flower.runtime.planning.plan import Plan, format_score, metric_label
from bridge_flower.runtime.results.backdoor.figures import Backdoor, described
from bridge_flower.runtime.results.metrics import Row
from bridge_flower.runtime.results.repairing import repairs_in
from bridge_flower.runtime.results.scores import means_in
from bridge_flower.runtime.search.trials import ENTRY
from bridge_flower.tasks.meters import LABELS
from bridge_flower.tasks.repair.final import logger as ending_log

_QUIET_SECONDS = 3600.0
"""An unlimited run prints a row whenever its round has doubled, and otherwise after so long."""
_NEXT_LINE = f"\n{'':<11}"


def introduce(plan: Plan) -> None:
    print(plan.describe(), flush=True)
    warn(plan.warnings)


@contextmanager
def progress(plan: Plan, opening: str) -> Iterator[Callable[[Row], None]]:
    """Yield a watcher that moves a bar or, where there is no terminal, prints each row."""
    unlimited, shown_round, shown_at = plan.config.unlimited, 0, time.monotonic()
    with progress_bar(0, None if unlimited else plan.config.rounds, opening) as bar:

        def watch(row: Row) -> None:
            nonlocal shown_round, shown_at
            accuracy = plan.format_accuracy(row.accuracy)
            state = f"{accuracy}, consensus distance {row.consensus_distance:.3g}"
            bar.update(bar.task_ids[0], completed=row.round, description=state)
            due = row.round >= 2 * shown_round or time.monotonic() > shown_at + _QUIET_SECONDS
            if bar.disable and (due or not unlimited):
                of = "" if unlimited else f"/{plan.config.rounds}"
                sys.stderr.write(f"Round {row.round}{of}: {state}\n")
                shown_round, shown_at = row.round, time.monotonic()

        def show(text: str) -> None:
            bar.update(bar.task_ids[0], description=text)
            if bar.disable:
                sys.stderr.write(f"{text}\n")

        with _ending_shown(show):
            yield watch


@contextmanager
def _ending_shown(show: Callable[[str], None]) -> Iterator[None]:
    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            show(record.getMessage())

    level, ending_log.propagate = ending_log.level, False
    ending_log.setLevel(logging.INFO)
    ending_log.addHandler(handler := Handler())
    try:
        yield
    finally:
        ending_log.removeHandler(handler)
        ending_log.setLevel(level)
        ending_log.propagate = True


def summarise(plan: Plan, summary: dict[str, Any], folder: Path) -> None:
    warn(summary.get("warnings", [])[len(plan.warnings) :])
    lines = {}
    if summary["status"] == "completed":
        accuracy = summary["accuracy"]
        metric = "Accuracy" if plan.metric == "accuracy" else metric_label(plan.metric)
        mean, worst = (format_score(plan.metric, accuracy[which]) for which in ("mean", "min"))
        one_score = len(plan.nodes) == 1 or (plan.server is not None and not plan.task.own_metrics)
        lines = {
            "Completed": f"{summary['rounds']:,} rounds in {summary['seconds']:.1f} s",
            metric: mean if one_score else f"{mean} mean, {worst} worst honest node",
            "Scores": _scores(summary),
            "Consensus": f"distance {summary['consensus_distance']:.3g}",
            "Messages": f"{decimal(summary['bytes_sent'])} sent, {summary['dropped']:,} dropped, "
            f"{summary['missing']:,} missing",
        }
        if plan.lacks_score(accuracy["mean"]):
            lines[metric] = "no score. Under epsilon, only a test file gives one"
        if spent := summary.get(PRIVACY):
            simulated = ", in a simulation, which protects nobody" * (not plan.on_device)
            lines["Privacy"] = described_spending(spent) + simulated
        if plan.config.trusted:
            lines["Trusted"] = plan.describe_trusted()
        if repairs := repairs_in(summary):
            lines["Repair"] = repairs.describe(plan.format_score)
        lines["Backdoor"] = _backdoor(plan, summary)
        if "suspects" in summary:
            lines["Suspects"] = _suspects(summary["suspects"])
    if ENTRY in summary and summary["status"] != "failed":
        lines["Scales"] = _scales(plan.metric, summary[ENTRY])
    here = Path.cwd()
    lines["Results"] = str(folder.relative_to(here) if folder.is_relative_to(here) else folder)
    print_fields(lines)


def _scores(summary: dict[str, Any]) -> str:
    return ", ".join(
        f"{LABELS[name]} {mean:.1%}" if name in LABELS else f"{name} {format_score(name, mean)}"
        for name, mean in means_in(summary).items()
        if mean is not None
    )


def _backdoor(plan: Plan, summary: dict[str, Any]) -> str:
    lines, worst = list(described(summary)), Backdoor.worst_in(summary)
    if worst and worst.tested and ENTRY not in summary and plan.adversary.active:
        lines.append("That is at this scale only. Try attack-scale=worst")
    return _NEXT_LINE.join(lines)


def _scales(metric: str, search: dict[str, Any]) -> str:
    width, lines = max(len(str(trial["scale"])) for trial in search["trials"]), []
    for trial in search["trials"]:
        mean, least = (format_score(metric, trial["accuracy"][which]) for which in ("mean", "min"))
        text = "diverged" if trial["status"] == "diverged" else f"{mean} mean, {least} worst node"
        if trial["status"] != "diverged" and (backdoor := Backdoor.worst_in(trial)):
            text += f", backdoor {backdoor.describe()}"
        chosen = "  (the worst, and the result)" * (trial["scale"] == search["scale"])
        lines.append(f"{trial['scale']!s:<{width}}  {text}{chosen}")
    return _NEXT_LINE.join(lines)


def _suspects(ranking: list[dict[str, Any]], most: int = 8) -> str:
    flagged = [
        f"{entry['node']} ({entry['flagged_by']} of {entry['judges']} flag it)"
        for entry in ranking
        if entry["flagged_by"]
    ]
    more = f", and {len(flagged) - most} more" * (len(flagged) > most)
    return ", ".join(flagged[:most]) + more or "nobody is flagged"


def list_keys() -> None:
    rows = [
        [key, str(field.default).lower() or '""', str(field.description).replace("`", "")]
        for key, field in FIELDS.items()
    ]
    print_table(Table("", ["Key", "Default", "Meaning"], rows, words=3))
