"""A search's runs, one after another, in a folder that ends up as that of the worst."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import networkx as nx
import tomli_w

from bridge_flower.common import read_toml
from bridge_flower.common.durable import write_whole
from bridge_flower.runtime.migrations.runs import refuse_mixed_search
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.folder import CONFIG, SUMMARY, RunFolder
from bridge_flower.runtime.results.repairing import drop_unrepaired
from bridge_flower.runtime.results.writing import check_can_run
from bridge_flower.runtime.search.trials import ENTRY, Scale, ScaleSearch, Summary

TRIALS = "trials"

Runner = Callable[[Plan, RunFolder], Summary]
"""Runs a plan to its end in a folder, and returns the summary."""


def run_search(
    search: ScaleSearch, plan: Plan, folder: RunFolder, run: Runner, graph: nx.Graph | None = None
) -> dict[str, Any]:
    """Return the summary of the worst run, or of one that failed. `plan` has its data."""
    asked = replace(
        plan, config=plan.config.model_copy(update={"attack_scale": search.requested()})
    )
    check_can_run(asked, folder, asked.identity)
    if not plan.config.resume:
        folder.begin(asked)
    with folder.lock():
        refuse_mixed_search(folder.path, folder.summary().get("identity", {}), asked.identity)
        folder.update_summary(status="running", message=None, identity=asked.identity)
        try:
            while wanted := search.wanted():
                summary = _run_trial(plan, wanted[0], folder, run, graph)
                if summary["status"] == "failed":
                    message = f"At attack-scale={wanted[0]}: {summary['message']}"
                    folder.update_summary(status="failed", message=message)
                    return folder.summary()
                search.tried[wanted[0]] = summary
                folder.update_summary(**{ENTRY: search.entry()})
                for scale in search.tried.keys() - {search.worst()}:
                    _drop_models(_trial_path(folder, scale))
        except BaseException as error:
            folder.record_early_end(error)
            raise
        _adopt_worst(search, folder)
    return folder.summary()


def finished_trials(folder: RunFolder) -> list[tuple[Scale, RunFolder]]:
    """Return the runs that a resumed search does not repeat, with their scales."""
    trials = map(RunFolder, sorted(folder.path.glob(f"{TRIALS}/scale-*")))
    return [(read_toml(t.path / CONFIG)["attack-scale"], t) for t in trials if t.finished]


def _trial_path(folder: RunFolder, scale: Scale) -> Path:
    return folder.path / TRIALS / f"scale-{scale}"


def _run_trial(
    plan: Plan, scale: Scale, folder: RunFolder, run: Runner, graph: nx.Graph | None
) -> Summary:
    trial = RunFolder(_trial_path(folder, scale))
    if trial.finished:
        return trial.summary()
    if not (begun := (trial.path / CONFIG).exists()):
        shutil.rmtree(trial.path, ignore_errors=True)  # it may hold the log of a start that failed
    keys = {"attack_scale": scale, "out": str(trial.path), "resume": str(trial.path) * begun}
    config = plan.config.model_copy(update=keys)
    return run(make_plan(config, graph), RunFolder.make(config))


def _adopt_worst(search: ScaleSearch, folder: RunFolder) -> None:
    """The summary comes last, so that a search that is cut off here can still be resumed."""
    worst = _trial_path(folder, search.worst())
    others = shutil.ignore_patterns(CONFIG, SUMMARY)
    shutil.copytree(worst, folder.path, ignore=others, dirs_exist_ok=True)
    keys = read_toml(folder.path / CONFIG) | {"attack-scale": search.worst()}
    folder.update_summary(identity={})  # until the config is replaced, either may be right
    write_whole(folder.path / CONFIG, tomli_w.dumps(keys).encode())
    folder.update_summary(**search.summary())
    _drop_models(worst)


def _drop_models(trial: Path) -> None:
    for file in trial.glob("*.safetensors"):
        file.unlink()
    drop_unrepaired(RunFolder(trial))
