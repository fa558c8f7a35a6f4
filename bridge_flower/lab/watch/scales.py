"""What the live page shows of a search for an attack's worst scale."""

from pathlib import Path

from bridge_flower.lab.report.study import Run
from bridge_flower.lab.watch import text
from bridge_flower.lab.watch.view import Fact, Table
from bridge_flower.runtime.results.folder import SUMMARY
from bridge_flower.runtime.search.ladder import MOST_RUNS
from bridge_flower.runtime.search.run import TRIALS
from bridge_flower.runtime.search.trials import ENTRY


def latest_trial(search: Run) -> Path | None:
    """Return the folder of the run that an unfinished search began last, if it is one."""
    summaries = [] if search.finished else search.path.glob(f"{TRIALS}/*/{SUMMARY}")
    latest = max(summaries, key=lambda file: file.stat().st_mtime_ns, default=None)
    return latest and latest.parent


def search_facts(search: Run, shown: Run) -> list[Fact]:
    """`shown` is the run whose curves the page has."""
    entry, facts = search.summary.get(ENTRY), []
    if shown is not search:
        attacks = len(str(search.keys["attack"]).split(","))
        tried = len(entry["trials"]) if entry else 0
        facts.append(Fact("Scales tried", f"{tried} of ≤ {MOST_RUNS * attacks}"))
        facts.append(Fact("Scale now", _scale(shown.keys["attack-scale"])))
    if entry:
        label = "Worst scale" if search.finished else "Worst so far"
        facts.append(Fact(label, _scale(entry["scale"])))
    return facts


def scales_table(search: Run, metric: str) -> Table:
    trials = search.summary[ENTRY]["trials"]
    has_backdoor = any("backdoor_success" in trial for trial in trials)
    header = ["Scale", "State", text.heading(metric), "Worst node"]
    rows = [
        [_scale(trial["scale"]), text.shown(trial["status"])]
        + [text.score(metric, trial["accuracy"][which]) for which in ("mean", "min")]
        + [text.score(metric, trial.get("backdoor_success"))] * has_backdoor
        for trial in trials
    ]
    return Table(header + ["Backdoor success"] * has_backdoor, rows, words=2)


def _scale(scale: object) -> str:
    return text.shown(scale).removesuffix(".0")
