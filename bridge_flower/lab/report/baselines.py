"""The baselines of a single run, computed once and kept with its report."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bridge_flower.common import ConfigError
from bridge_flower.lab.report.study import Run, Study, read_run
from bridge_flower.lab.sweep.baselines import BASELINES, baseline_keys, baseline_label
from bridge_flower.lab.sweep.cells import Cell, name_of
from bridge_flower.lab.sweep.folder import SweepFolder
from bridge_flower.lab.sweep.users_files import app_digest
from bridge_flower.lab.sweep.worker import run_cell
from bridge_flower.runtime.config.keys import OPERATIONAL_KEYS, make_config
from bridge_flower.runtime.config.reading import stored_keys
from bridge_flower.runtime.planning.make import plan_without_data

_LEFT_OUT = OPERATIONAL_KEYS - {"data-dir", "eval-every", "eval-samples"}


def add_baselines(study: Study, cache: Path, announce: Callable[[str], None]) -> None:
    (run,), folder = study.runs, SweepFolder(cache)
    if not run.rows:
        return
    if run.device is not None or "run" in run.summary:
        study.notes.append("There are no baselines: real devices keep their data to themselves.")
        return
    stored = stored_keys(run.path)
    keys = {key: value for key, value in stored.items() if key not in _LEFT_OUT}
    code = {}
    if keys.get("app"):
        try:
            code["app-digest"] = app_digest(keys["app"], keys["app-config"])
        except ConfigError as error:
            study.notes.append(f"There are no baselines. {error}")
            return
        study.notes.append(
            "The baselines come from the app's present code. They are comparable with the run "
            "only if that code has not changed since."
        )
    elif _rate_was_auto(keys):  # then it holds the method's own factor, which is not theirs
        keys["learning-rate"] = "auto"
    for name in BASELINES:
        own = baseline_keys(name, keys, run.keys["nodes"])
        cell, label = Cell(own, name_of(own | code), baseline=True), baseline_label(own)
        if _fault(read_run(folder.of(cell), own), run):
            announce(label)
            folder.store(cell, run_cell(own))
        baseline = read_run(folder.of(cell), own)
        if fault := _fault(baseline, run):
            study.notes.append(f"The baseline {label} is missing. {fault}")
        else:
            run.baselines.append(baseline)


def _fault(baseline: Run, run: Run) -> str:
    """Say why a run cannot be held against a baseline, if it cannot."""
    if not baseline.finished:
        return str(baseline.summary.get("message", baseline.status))
    if run.keys["app"]:  # each node has a test set of its own, and a baseline has more honest nodes
        return ""
    ours, theirs = run.identity.get("data"), baseline.identity.get("data")
    # Both start from one model, so their first losses differ only if it or the test set does.
    if ours != theirs or not math.isclose(run.rows[0].loss, baseline.rows[0].loss, rel_tol=1e-4):
        return "The data or the model has changed since the run."
    return ""


def _rate_was_auto(keys: dict[str, Any]) -> bool:
    try:
        plan = plan_without_data(make_config(keys, {"learning-rate": "auto"})).with_data()
    except ConfigError:
        return False
    return bool(plan.config.learning_rate == keys["learning-rate"])
