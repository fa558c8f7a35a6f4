"""What a sweep shows in the terminal."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from bridge_flower.cli.terminal import counted_lines, print_fields
from bridge_flower.lab.sweep.baselines import baseline_label
from bridge_flower.lab.sweep.cells import Cell, varying_keys, written
from bridge_flower.lab.sweep.driver import Sweep, Watch
from bridge_flower.lab.sweep.folder import TABLE
from bridge_flower.runtime.planning.plan import format_score, metric_label
from bridge_flower.runtime.results.backdoor.figures import Backdoor
from bridge_flower.runtime.search.ladder import MOST_RUNS
from bridge_flower.runtime.search.trials import ENTRY


def list_cells(sweep: Sweep) -> None:
    print(_heading(sweep))
    for cell in sweep.cells:
        status = "refused" if cell.refusal else sweep.summaries[cell.run]["status"]
        notes = " (baseline)" * cell.baseline + f": {cell.refusal}" * bool(cell.refusal)
        print(f"{cell.run} {status:<9} {written(cell.keys)}{notes}")


@contextmanager
def progress(sweep: Sweep) -> Iterator[Watch]:
    """Yield a watcher that prints a line for each run."""
    print(_heading(sweep), flush=True)
    varying = varying_keys(cell.keys for cell in sweep.cells if not cell.baseline)
    total = len(sweep.runs)
    with counted_lines(total - len(sweep.unfinished), total) as show:
        yield lambda cell, summary: show(f"{_name(cell, varying)}: {_outcome(summary)}")


def summarise(sweep: Sweep) -> None:
    counts = Counter(summary["status"] for summary in sweep.summaries.values())
    lines = {
        "Runs": ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items())),
        "Results": sweep.folder.path / TABLE,
        "Next": f"bridge-flower report {shlex.quote(str(sweep.folder.path))}",
    }
    print_fields(lines)


def _heading(sweep: Sweep) -> str:
    added, runs = sum(cell.baseline for cell in sweep.cells), len(sweep.runs)
    searches = sum(cell.searches for cell in sweep.runs.values())
    return (
        f"{sweep.title}: {len(sweep.cells) - added:,} cells and {added:,} baselines need "
        f"{runs:,} runs, {runs - len(sweep.unfinished):,} of them finished"
        + f". For {searches:,}, a search makes up to {MOST_RUNS} runs an attack" * bool(searches)
        + ". For a backdoor's baseline, a worker also runs each set-up once with no attacker"
        * any(cell.has_control for cell in sweep.unfinished)
    )


def _name(cell: Cell, varying: list[str]) -> str:
    keys = {key: cell.keys[key] for key in varying if key in cell.keys}
    if not cell.baseline:
        return written(keys) or cell.run
    own = {key: keys[key] for key in keys if key not in ("algorithm", "attack", "byzantine")}
    return f"{baseline_label(cell.keys)} {written(own)}".strip()


def _outcome(summary: Mapping[str, Any]) -> str:
    if summary["status"] == "failed":
        return f"failed. {summary['message']}"
    scale = f", at scale {summary[ENTRY]['scale']}" if ENTRY in summary else ""
    if summary["status"] == "diverged":
        return f"diverged by round {summary['rounds']:,}{scale}"
    metric = summary.get("metric", "accuracy")
    mean, least = (format_score(metric, summary["accuracy"][which]) for which in ("mean", "min"))
    text = f"{metric_label(metric)} {mean}" + f", worst node {least}" * (least != mean)
    if backdoor := Backdoor.worst_in(summary):
        text += f", backdoor {backdoor.describe()}"
    return text + scale
