"""Each method's worst case by the share of the nodes that attack, and what it loses against DGD."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.lab.report.entry import Entry
from bridge_flower.lab.report.measures import NOTHING, RECALL, Metric, mean
from bridge_flower.lab.report.panels import (
    NO_ATTACK,
    NO_SETTING,
    Panel,
    Series,
    arrange,
    by_setting,
    follows,
    grouped,
)
from bridge_flower.lab.report.study import Run
from bridge_flower.lab.sweep.cells import varying_keys, written
from bridge_flower.lab.table import RECALL_HEADER, Table
from bridge_flower.lab.text import scale
from bridge_flower.runtime.config.attackers import ATTACK_KEYS
from bridge_flower.runtime.config.keys import DEFAULTS

REFERENCE = "dgd, attackers silent"
_ALONG = ("byzantine", "b")
_TELLING = ("topology", "app", "fraction", "dataset", "model", "partition")
"""The keys by which a title had best tell its setting from the others."""
_ACCURACY = methodcaller("lowest", "accuracy")


@dataclass(frozen=True)
class Point:
    """All that one method met with so many attackers."""

    series: Series

    @property
    def share(self) -> float:
        return float(_attackers(run := self.series.runs[0]) / run.keys["nodes"])

    def worst(self, figure: Callable[[Run], float | None] = _ACCURACY) -> dict[int, Run]:
        """Return each seed's run with the lowest figure. One that is not a number is lowest."""
        known = {run: value for run in self.series.measured if (value := figure(run)) is not None}
        ranked = sorted(known, key=lambda run: -math.inf if math.isnan(known[run]) else known[run])
        return {seed: runs[0] for seed, runs in sorted(grouped(ranked, _seed).items())}

    @property
    def values(self) -> Vector:
        return np.array(list(map(_ACCURACY, self.worst().values())))

    @property
    def is_whole(self) -> bool:
        """Whether every seed has a result under every attack."""
        met = grouped(self.series.measured, _seed).values()
        seeds_alike = len({frozenset(map(_attack, runs)) for runs in met}) == 1
        return seeds_alike and all(run.finished for run in self.series.runs)

    def text(self, metric: Metric, figure: Callable[[Run], float | None] = _ACCURACY) -> str:
        worst = set(self.worst(figure).values())
        entry = Entry.of(self.series, metric, lambda run: figure(run) if run in worst else None)
        return "≤ " * (bool(worst) and not self.is_whole) + entry.full


def points_of(series: Series) -> list[Point]:
    """The runs without an attack are one point, whatever their `b`."""
    by_count = sorted(grouped(series.runs, _attackers).items())
    return [Point(replace(series, runs=runs)) for _, runs in by_count]


def has_several_shares(panel: Panel) -> bool:
    return len({_attackers(run) for series in panel.methods for run in series.runs} - {0}) > 1


def compared(runs: Sequence[Run]) -> list[Run]:
    """Leave out `dgd` where it is only what the methods that meet attacks are held against."""
    attacked = {run.keys["algorithm"] for run in runs if not run.is_harmless}
    is_rival = not attacked or "dgd" in attacked or not any(map(_is_reference, runs))
    return [run for run in runs if is_rival or run.keys["algorithm"] != "dgd"]


def by_share(runs: Sequence[Run]) -> list[Panel]:
    """Return a panel for each setting, whose series hold every attack and number of attackers.

    The baseline, if there is one, is `dgd` under `silent`, and with no attacker.
    """
    settings = by_setting(arrange([run for run in runs if not run.keys["faulty-links"]], _ALONG))
    panels = []
    for alike in settings.values():
        methods = _joined([series for panel in alike for series in panel.methods])
        baselines = _joined([series for panel in alike for series in panel.baselines])
        if lines := [line for series in methods for line in _lines(series)]:
            lines.sort(key=lambda line: _place(points_of(line)[-1])[-1])
            panels.append(Panel("", "", lines, _reference([*methods, *baselines])))
    titles = _titles([panel.methods[0].runs[0] for panel in panels])
    return [replace(panel, setting=title) for panel, title in zip(panels, titles, strict=True)]


def losses(panel: Panel) -> Table:
    """Make a row for each number of attackers and method, the best first."""
    references = {point.share: point for series in panel.baselines for point in points_of(series)}
    has_recall = any(run.has_recall for series in panel.methods for run in series.runs)
    metric, rows = panel.metric, []
    points = [each for series in panel.methods for p in points_of(series) for each in _by_b(p)]
    for point in sorted(points, key=_place):
        run, attacks = point.series.runs[0], {run.keys["attack"] for run in point.series.measured}
        count, reference = _attackers(run), references.get(point.share)
        row = [f"{count} of {run.keys['nodes']}", point.series.label, str(run.keys["b"])]
        row += [_worst_attacks(point), str(len(attacks)) if count else NOTHING, point.text(metric)]
        row += [point.text(RECALL, methodcaller("lowest_recall"))] * has_recall
        against = [reference.text(metric), _lost(point, reference, metric)] if reference else []
        rows.append(row + (against or [NOTHING] * 2) * bool(references))
    header = ["Attackers", "Method", "b", "Worst attack", "Attacks met", "Worst found"]
    header += [RECALL_HEADER] * has_recall
    header += [REFERENCE, "Points lost" if metric.is_share else "Lost"] * bool(references)
    caption = ": ".join(filter(None, [f"{metric.label} by the number of attackers", panel.setting]))
    return Table(caption, header, rows, words=4)


def _joined(parts: Sequence[Series]) -> list[Series]:
    return [
        replace(alike[0], runs=[run for series in alike for run in series.runs])
        for alike in grouped(parts, lambda series: series.label).values()
    ]


def _lines(series: Series) -> Iterator[Series]:
    """A method is one line if the attackers decide its `b`, and otherwise one for each `b`."""
    attacked = [run for run in series.runs if _attackers(run)]
    if all(map(_is_reference, attacked)):
        return
    if follows(attacked, "b", ["byzantine"]):
        yield series
        return
    for b, runs in grouped(series.runs, lambda run: run.keys["b"]).items():
        yield replace(series, label=f"{series.label} (b={b})", runs=runs)


def _reference(candidates: Sequence[Series]) -> list[Series]:
    plain = [series for series in candidates if series.algorithm == "dgd"]
    for series in plain:
        if silent := list(filter(_is_reference, series.runs)):
            clean = ([run for run in s.runs if not _attackers(run)] for s in [series, *plain])
            return [Series(REFERENCE, "dgd", next(filter(None, clean), []) + silent, baseline=True)]
    return []


def _titles(runs: Sequence[Run]) -> list[str]:
    """Name each run's setting by as few keys as tell them all apart."""
    varying = set(varying_keys(run.keys for run in runs)) - NO_SETTING - set(_ALONG)
    usual, chosen = DEFAULTS.keys(), list[str]()
    for key in [*_TELLING, *usual]:
        if key in varying and not follows(runs, key, chosen):
            chosen.append(key)
    return [
        written({k: run.keys[k] for k in chosen if k == "topology" or run.keys[k] != usual[k]})
        or written({key: run.keys[key] for key in chosen if run.keys[key] != ""})
        for run in runs
    ]


def _by_b(point: Point) -> list[Point]:
    by_b = grouped(point.series.runs, lambda run: run.keys["b"])
    return [Point(replace(point.series, runs=runs)) for runs in by_b.values()]


def _place(point: Point) -> tuple[float, int, float]:
    accuracy = float(np.nan_to_num(mean(point.values), nan=-math.inf))
    return point.share, 0 if point.share else point.series.runs[0].keys["b"], -accuracy


def _worst_attacks(point: Point) -> str:
    """Return that of each seed, or the one that they share."""
    if not point.share:
        return NO_ATTACK
    names = [
        run.keys["attack"] + ("" if run.scale is None else f" at {scale(run.scale_of_lowest)}")
        for run in point.worst().values()
    ]
    return " / ".join(names if len(set(names)) > 1 else names[:1]) or NOTHING


def _lost(point: Point, reference: Point, metric: Metric) -> str:
    """Seed by seed, since a seed decides whose data the attackers withhold."""
    ours, theirs = point.worst(), reference.worst()
    if not ours or ours.keys() - theirs.keys():
        return NOTHING
    lost = np.array([_ACCURACY(theirs[seed]) - _ACCURACY(run) for seed, run in ours.items()])
    return "≥ " * (not point.is_whole) + metric.spread(lost)


def _attackers(run: Run) -> int:
    if run.faultless or run.keys["attack"] == "none":
        return 0
    given = run.keys["byzantine"]
    return given if isinstance(given, int) else len(run.faulty) or len(given.split(","))


def _is_reference(run: Run) -> bool:
    return (run.keys["algorithm"], run.keys["attack"]) == ("dgd", "silent") and not run.faultless


def _attack(run: Run) -> tuple[object, ...]:
    return tuple(run.keys[key] for key in (*sorted(ATTACK_KEYS), "b"))


def _seed(run: Run) -> int:
    return int(run.keys["seed"])
