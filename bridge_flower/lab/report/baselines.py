"""The baselines of a single run, computed once and kept with its report."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from bridge_flower.common import ConfigError
from bridge_flower.lab.report.study import Study, read_run
from bridge_flower.lab.sweep.baselines import ATTACK_KEYS, LABELS, baseline_keys
from bridge_flower.lab.sweep.cells import settle
from bridge_flower.lab.sweep.folder import FINISHED, SweepFolder
from bridge_flower.lab.sweep.worker import run_cell
from bridge_flower.runtime.config import CIRCUMSTANCES, make_config
from bridge_flower.runtime.plan import sketch_plan

_LEFT_OUT = CIRCUMSTANCES - {"data-dir", "eval-every", "eval-samples"}


def add_baselines(study: Study, cache: Path, announce: Callable[[str], None]) -> None:
    (run,), folder = study.runs, SweepFolder(cache)
    if "data" in run.summary.get("identity", {}):
        study.notes.append("There are no baselines: this device learnt from a file of its own.")
        return
    keys = {key: value for key, value in run.keys.items() if key not in _LEFT_OUT}
    if _rate_was_auto(keys):  # then it holds the method's own factor, which is not theirs
        keys["learning-rate"] = "auto"
    for name, label in LABELS.items():
        cell, _ = settle(baseline_keys(name, keys, keys["nodes"]), baseline=True)
        if folder.summary(cell)["status"] not in FINISHED:
            announce(label)
            folder.store(cell, run_cell(cell.keys))
        if (baseline := read_run(folder.of(cell), cell.keys)).finished:
            run.baselines.append(baseline)
        else:
            study.notes.append(f"The baseline {label} is missing. {baseline.summary['message']}")


def _rate_was_auto(keys: dict[str, Any]) -> bool:
    plain = {key: value for key, value in keys.items() if key not in ATTACK_KEYS}
    try:
        plan = sketch_plan(make_config(plain, {"learning-rate": "auto"}))
    except ConfigError:
        return False
    return bool(plan.config.learning_rate == keys["learning-rate"])
