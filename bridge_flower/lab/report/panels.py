"""Which runs are alike. Only seeds are ever averaged; any other key sets runs apart."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from bridge_flower.common import Vector, spelled
from bridge_flower.lab.report.measures import Metric, metric_of
from bridge_flower.lab.report.study import Run
from bridge_flower.lab.sweep.baselines import baseline_label
from bridge_flower.lab.sweep.cells import varying_keys, written
from bridge_flower.runtime.config.attackers import ATTACK_KEYS
from bridge_flower.runtime.config.keys import DEFAULTS
from bridge_flower.runtime.results.backdoor.figures import Backdoor
from bridge_flower.tasks.app.project import THE_APPS_OWN, app_config_in

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

NO_FAULTS, NO_ATTACK = "no faults", "no attack"

_METHOD_KEYS = ("algorithm", "options", "trusted")
NO_SETTING = {*_METHOD_KEYS, *ATTACK_KEYS, "seed", "data-dir", "download", "hosts", "format"}
_TUNING = {
    *("b", "learning-rate", "schedule", "decay-rounds", "momentum", "nesterov", "local-steps"),
    *("batch-size", "rounds", "eval-every", "detect", "detect-window", "detect-threshold"),
    "optimizer",
}
"""Keys that a sweep may set for each method, without parting the methods from one another."""


@dataclass(frozen=True)
class Series:
    """One method in one panel, with a run for each seed."""

    label: str
    algorithm: str
    runs: list[Run]
    baseline: bool = False

    @property
    def measured(self) -> list[Run]:
        return [run for run in self.runs if run.rows]

    @property
    def followed(self) -> list[Backdoor]:
        """Each seed's worst backdoor as trained, if its success is known by round."""
        worst = (run.backdoor(before_repair=True) for run in self.measured)
        return [backdoor for backdoor in worst if backdoor and backdoor.by_round]

    @property
    def diverged(self) -> bool:
        return any(run.status == "diverged" for run in self.runs)

    def has(self, column: str) -> bool:
        """An app may report no loss, and a server has no consensus distance. Both are then 0."""
        return any(getattr(row, column) for run in self.runs for row in run.rows)

    def finals(self, column: str) -> Vector:
        return np.array([run.last(column) for run in self.measured])

    def curves(self, column: str) -> Vector:
        """Return a row for each seed. All end with the shortest, lest a survivor flatter."""
        length = min(len(run.rows) for run in self.measured)
        rows = [[getattr(row, column) for row in run.rows[:length]] for run in self.measured]
        return np.array(rows, float)


@dataclass(frozen=True)
class Panel:
    setting: str
    attack: str
    methods: list[Series]
    baselines: list[Series]

    @property
    def title(self) -> str:
        return "\n".join(filter(None, [self.setting, self.attack]))

    @property
    def series(self) -> list[Series]:
        return self.methods + self.baselines

    @property
    def has_backdoor(self) -> bool:
        return any(run.backdoors() and not run.faultless for s in self.methods for run in s.runs)

    @property
    def metric(self) -> Metric:
        return metric_of(run for series in self.series for run in series.runs)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def by_setting(panels: Iterable[Panel]) -> dict[str, list[Panel]]:
    return grouped(panels, lambda panel: panel.setting)


def follows(runs: Iterable[Run], key: str, others: Collection[str]) -> bool:
    """Say whether some keys decide another."""
    groups = grouped(runs, lambda run: tuple(map(run.keys.get, others))).values()
    return all(len({run.keys.get(key) for run in group}) == 1 for group in groups)


def arrange(runs: Sequence[Run], along: Collection[str] = ()) -> list[Panel]:
    """Make a panel for each setting and attack. Keys in `along` are left to vary in a series."""
    varying = [key for key in varying_keys(run.keys for run in runs) if key not in along]
    fixed = [key for key in varying if key not in NO_SETTING | _TUNING]
    tuned = [
        key
        for key in varying
        if key in _TUNING
        and follows(runs, key, [*fixed, *_METHOD_KEYS])
        and not follows(runs, key, fixed)
    ]
    setting_keys = [key for key in varying if key not in NO_SETTING and key not in tuned]
    attack_keys = [key for key in varying if key in ATTACK_KEYS - {"attack"}]
    panels = []
    for setting, alike in _settings(runs, setting_keys).items():
        usual = {key: _usual(alike, key) for key in tuned}
        for attack, attacked in grouped(alike, lambda run: _attack(run, attack_keys)).items():
            panels.append(_panel(setting, attack, attacked, usual, along))
    return panels


def _settings(runs: Sequence[Run], keys: list[str]) -> dict[str, list[Run]]:
    """Group by some keys. A run without faults joins each group that differs in faults alone."""
    others = [key for key in keys if key not in ("byzantine", "faulty-links")]
    text = partial(_setting_text, _shared_app_config(runs))
    clean = grouped((run for run in runs if run.faultless), lambda run: text(run, others))
    faulty = grouped((run for run in runs if not run.faultless), lambda run: text(run, keys))
    joined = {setting: text(alike[0], others) for setting, alike in faulty.items()}
    alone = {setting: alike for setting, alike in clean.items() if setting not in joined.values()}
    return alone | {s: clean.get(joined[s], []) + alike for s, alike in faulty.items()}


def _shared_app_config(runs: Iterable[Run]) -> set[tuple[str, str]]:
    texts = {run.keys["app-config"] for run in runs if run.keys["app"]} or {""}
    return set.intersection(*(set(app_config_in(text).items()) for text in texts))


def _setting_text(shared: set[tuple[str, str]], run: Run, keys: Iterable[str]) -> str:
    """Leave out the keys that do not apply to a run, where a sweep mixes apps and other tasks."""
    idle = set(map(spelled, THE_APPS_OWN)) if run.keys["app"] else {"app", "app-config", "metric"}
    shown = {key: run.keys.get(key, "") for key in keys if key not in idle}
    if "app-config" in shown:
        pairs = app_config_in(shown["app-config"]).items()
        shown["app-config"] = ",".join(f"{k}={v}" for k, v in pairs if (k, v) not in shared)
    return written({key: value for key, value in shown.items() if value or key != "app-config"})


def _panel(
    setting: str, attack: str, runs: list[Run], usual: dict[str, Any], along: Collection[str]
) -> Panel:
    def own_keys(run: Run) -> list[str]:
        return [key for key in usual if run.keys[key] != usual[key]]

    def label(run: Run) -> str:
        shown = ["trusted"] * bool(run.keys["trusted"]) + own_keys(run)
        own = " ".join(filter(None, [run.keys["options"], _text(run, shown)]))
        return f"{run.keys['algorithm']} ({own})" if own else str(run.keys["algorithm"])

    def once(runs: Iterable[Run]) -> list[Run]:
        same = grouped(runs, lambda run: tuple(map(run.keys.get, ["seed", *along])))
        return [max(group, key=lambda run: run.finished) for group in same.values()]

    methods = [
        Series(name, group[0].keys["algorithm"], once(group))
        for name, group in grouped(runs, label).items()
    ]
    # Methods that are tuned apart have baselines apart. Show those of the plainest.
    plainest = min((r for r in runs if r.baselines), key=lambda r: len(own_keys(r)), default=None)
    peers = [run for run in runs if plainest and _text(run, usual) == _text(plainest, usual)]
    # A baseline takes its place along an axis from the run that is held against it.
    placed = [
        Run(b.keys | {key: run.keys[key] for key in along}, b.summary, b.rows, b.path)
        for run in peers
        for b in run.baselines
    ]
    baselines = [
        Series(baseline_label(group[0].keys), name, once(group), baseline=True)
        for name, group in grouped(placed, lambda run: run.keys["algorithm"]).items()
    ]
    return Panel(setting, attack, methods, baselines)


def _usual(runs: Iterable[Run], key: str) -> Any:
    """Return the value that needs no mention: the default if any run has it, else the commonest."""
    counts = Counter(run.keys[key] for run in runs)
    default = DEFAULTS.keys()[key]
    return default if default in counts else counts.most_common(1)[0][0]


def _attack(run: Run, varying: Iterable[str]) -> str:
    if run.faultless:
        return NO_FAULTS
    if run.keys["attack"] == "none":
        return NO_ATTACK
    own = [key for key in varying if run.keys[key] != DEFAULTS.keys()[key]]
    return f"{run.keys['attack']} {_text(run, own)}".strip()


def _text(run: Run, keys: Iterable[str]) -> str:
    return written({key: run.keys.get(key, "") for key in keys})
