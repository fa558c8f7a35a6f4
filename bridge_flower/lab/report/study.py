"""The runs that a folder holds, read without changing it."""

import fcntl
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from bridge_flower.common import ConfigError
from bridge_flower.data.assembly import REGRESSION
from bridge_flower.lab.sweep.cells import with_defaults
from bridge_flower.lab.sweep.folder import FINISHED, LISTING, SweepFolder
from bridge_flower.runtime.config.reading import read_keys
from bridge_flower.runtime.config.values import WORST
from bridge_flower.runtime.migrations.runs import names_as_run, origin_notes
from bridge_flower.runtime.results.backdoor.figures import Backdoor
from bridge_flower.runtime.results.folder import CONFIG, FORMAT, METRICS, SUMMARY, RunFolder
from bridge_flower.runtime.results.metrics import Row
from bridge_flower.runtime.results.scores import means_in
from bridge_flower.runtime.search.trials import ENTRY
from bridge_flower.tasks.meters import WORST_RECALL

KILLED, WAITING = "killed", "waiting for its server"


@dataclass(eq=False)
class Run:
    keys: dict[str, Any]
    """All of them, defaults too, for show: paths lack the folders that they share."""
    summary: dict[str, Any]
    rows: list[Row]
    path: Path
    baselines: list["Run"] = field(default_factory=list)

    @property
    def status(self) -> str:
        return str(self.summary.get("status", "pending"))

    @property
    def finished(self) -> bool:
        return self.status in FINISHED

    @property
    def identity(self) -> dict[str, Any]:
        return dict(self.summary.get("identity", {}))

    @property
    def device(self) -> str | None:
        """The node's name, if this is the folder of one real device."""
        return self.identity.get("node")

    @cached_property
    def faulty(self) -> set[str]:
        return set(map(str, self.summary.get("byzantine", [])))

    @property
    def flagged(self) -> dict[str, str]:
        """By each node that a detector flags, its votes in words."""
        return {
            str(entry["node"]): f"flagged by {entry['flagged_by']:d} of {entry['judges']:d} judges"
            for entry in self.summary.get("suspects", [])
            if entry["flagged_by"]
        }

    @property
    def regression(self) -> bool:
        # A run that was cut off has not yet named its metric.
        return self.summary.get("metric") == "r2" or self.keys["problem"] == REGRESSION

    @property
    def app_metric(self) -> str:
        """The metric of a user's app or task that stands for its accuracy, if that is known yet."""
        return str(self.identity.get("metric", self.keys["metric"]))

    @property
    def faultless(self) -> bool:
        return not (self.keys["byzantine"] or self.keys["faulty-links"])

    @property
    def is_harmless(self) -> bool:
        return self.faultless or self.keys["attack"] in ("none", "silent")

    def last(self, column: str) -> float:
        return float(getattr(self.rows[-1], column)) if self.rows else math.nan

    def lowest(self, column: str) -> float:
        """Return the last `accuracy` or `accuracy_min`: after a search, its lowest at any scale."""
        which = "mean" if column == "accuracy" else "min"
        return min([self.last(column), *(trial["accuracy"][which] for trial in self._trials)])

    @property
    def has_recall(self) -> bool:
        return WORST_RECALL in means_in(self.summary)

    def lowest_recall(self) -> float | None:
        """Return the worst class's recall: after a search, its lowest at any scale."""
        if self.status == "diverged":  # it has no scores, and must not be passed over
            return 0.0
        recalls = (means_in(each).get(WORST_RECALL) for each in [self.summary, *self._trials])
        return min((recall for recall in recalls if recall is not None), default=None)

    @property
    def is_repaired(self) -> bool:
        return any(backdoor.is_repaired for backdoor in self.backdoors())

    def lowest_before_repair(self) -> float:
        """As `lowest` of the accuracy, for the models as training left them."""

        def accuracy(summary: dict[str, Any], last: float) -> float:
            before = summary.get("repair", {}).get("accuracy_before")
            return last if before is None else float(before)

        trials = (accuracy(trial, trial["accuracy"]["mean"]) for trial in self._trials)
        return min([accuracy(self.summary, self.last("accuracy")), *trials])

    def backdoors(self, before_repair: bool = False) -> list[Backdoor]:
        """Return each attack's figures: after a search, at every scale."""
        summaries = [self.summary, *self._trials]
        return [one for summary in summaries for one in Backdoor.all_in(summary, before_repair)]

    def backdoor(self, before_repair: bool = False) -> Backdoor | None:
        return Backdoor.worst_of(self.backdoors(before_repair))

    @property
    def scale(self) -> object:
        """The scale at which the attack ran, or None if it has none."""
        attacked = not self.faultless and self.keys["attack"] != "none"
        return self.identity.get("attack-scale") if attacked else None

    @property
    def scale_of_lowest(self) -> object:
        """Where the accuracy was lowest, which need not be where a backdoor did best."""
        lower = [t for t in self._trials if t["accuracy"]["mean"] < self.last("accuracy")]
        return min(lower, key=lambda t: t["accuracy"]["mean"])["scale"] if lower else self.scale

    @property
    def fixed_scale(self) -> bool:
        """Whether the attack has a scale that was not searched."""
        asked = self.summary.get(ENTRY, {}).get("requested", self.keys["attack-scale"])
        return self.scale is not None and set(str(asked).split(",")) != {WORST}

    @property
    def _trials(self) -> list[dict[str, Any]]:
        return list(self.summary.get(ENTRY, {}).get("trials", []))


@dataclass
class Study:
    title: str
    runs: list[Run]
    """Without the baselines, which hang on the runs that are held against them."""
    is_sweep: bool
    notes: list[str] = field(default_factory=list)
    """What the report lacks, and why."""
    findings: list[str] = field(default_factory=list)
    """Which method did best."""

    @property
    def baselines(self) -> list[Run]:
        return list(dict.fromkeys(baseline for run in self.runs for baseline in run.baselines))


def read_study(path: Path) -> Study:
    if (path / LISTING).is_file():
        return _read_sweep(SweepFolder(path))
    if (path / SUMMARY).is_file() and (path / CONFIG).is_file():
        run = read_run(RunFolder(path), read_keys(path / CONFIG))
        _shorten_paths([run])
        return Study(path.resolve().name, [run], is_sweep=False, notes=origin_notes(run.summary))
    raise ConfigError(
        f"{path} holds no run and no sweep. Give a folder with summary.json and config.toml, "
        f"or one with {LISTING}."
    )


def read_run(folder: RunFolder, keys: dict[str, Any], rows: bool = True) -> Run:
    summary = _present_summary(folder, keys)
    if not isinstance(version := summary.get("format", FORMAT), int) or version > FORMAT:
        raise ConfigError(
            f"{folder.path} has format {version!r:.20}, and this release reads up to {FORMAT}. "
            "Upgrade bridge-flower."
        )
    keys = names_as_run(with_defaults(keys), summary.get("identity", {}))
    return Run(keys, summary, folder.rows() if summary and rows else [], folder.path)


def _present_summary(folder: RunFolder, keys: dict[str, Any]) -> dict[str, Any]:
    """A process that is killed leaves its summary at `running`, but its lock goes with it."""
    was_locked, summary = _is_locked(folder), folder.summary()
    if summary.get("status") != "running" or was_locked or _is_locked(folder):
        return summary
    # On the relay, a device has a new process for each message, and none in between.
    if "node" in summary.get("identity", {}) and keys.get("overlay") != "direct":
        return summary | {"status": WAITING}
    message = "No process is writing this run any more. It was killed, or its machine went down."
    return summary | {"status": KILLED, "message": message}


def _is_locked(folder: RunFolder) -> bool:
    try:
        with (folder.path / METRICS).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # there is no such file
        pass
    return False


def _read_sweep(folder: SweepFolder) -> Study:
    title, cells = folder.listing()
    runs = [read_run(folder.of(cell), cell.keys) for cell in cells]
    _shorten_paths(runs)
    for cell, run in zip(cells, runs, strict=True):
        run.baselines = [runs[place] for place in cell.baselines]
    own = [run for cell, run in zip(cells, runs, strict=True) if not cell.baseline]
    study = Study(title, own, is_sweep=True)
    if pending := sum(run.status == "pending" for run in runs):
        study.notes.append(
            f"The sweep is unfinished: {pending:,} of its {len(runs):,} cells and baselines have "
            "no result yet."
        )
    return study


def _shorten_paths(runs: Sequence[Run]) -> None:
    for key in ("dataset", "topology", "task", "partition", "app", "trusted", "trigger"):
        if named := [run for run in runs if Path(str(run.keys[key])).is_absolute()]:
            shared = os.path.commonpath([Path(run.keys[key]).parent for run in named])
            for run in named:
                run.keys[key] = str(Path(run.keys[key]).relative_to(shared))
