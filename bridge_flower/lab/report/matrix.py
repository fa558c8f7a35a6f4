"""One setting's final accuracy for each method and attack, with each method's worst case."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter, methodcaller
from typing import Self

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from bridge_flower.common.text import shortened
from bridge_flower.lab.report.measures import NOTHING, RECALL, Metric, floor_of, mean, metric_of
from bridge_flower.lab.report.panels import NO_ATTACK, NO_FAULTS, Panel, Series, grouped
from bridge_flower.lab.report.study import Run
from bridge_flower.lab.report.style import wrapped
from bridge_flower.lab.table import BACKDOOR, WORST_NODE

WORST, WORST_FIXED = "Worst case", "Worst at fixed scales"
_ACCURACY, _WORST_NODE = methodcaller("lowest", "accuracy"), methodcaller("lowest", "accuracy_min")
_BACKDOOR, _RECALL = attrgetter("backdoor"), methodcaller("lowest_recall")


@dataclass(frozen=True)
class Entry:
    value: float
    """The mean over the seeds: NaN if there is none, and lowest of all if it is not a number."""
    brief: str
    full: str
    deviation: float = 0.0
    """Over the seeds."""
    is_final: bool = False
    """Whether all the runs that it stands for have ended."""

    @classmethod
    def of(
        cls, series: Series | None, metric: Metric, figure: Callable[[Run], float | None]
    ) -> Self:
        """`figure` is None for a run that lacks it."""
        runs = series.measured if series else []
        finals = np.array([value for value in map(figure, runs) if value is not None])
        if not (series and len(finals)):
            failed = series and not runs and any(run.status == "failed" for run in series.runs)
            text = "failed" if failed else NOTHING
            return cls(math.nan, text, text)
        is_final = all(run.finished for run in series.runs)
        marks = "†" * series.diverged + "*" * (not is_final)
        value = -math.inf if math.isnan(mean(finals)) else mean(finals)
        deviation = float(finals.std(ddof=1)) if len(finals) > 1 and math.isfinite(value) else 0.0
        texts = metric.text(value) + marks, metric.spread(finals) + marks
        return cls(value, *texts, deviation, is_final)


@dataclass(frozen=True)
class WorstCase:
    """What a method's mean accuracy under its worst attack does not tell."""

    attack: str
    series: Series | None
    """The runs under that attack."""
    recall: Entry
    """The worst class's recall, under any attack."""
    node: Entry
    """The worst honest node's accuracy, under any attack."""
    backdoor: Entry
    """The success of the most successful backdoor."""


@dataclass(frozen=True)
class Matrix:
    setting: str
    metric: Metric
    attacks: list[str]
    methods: dict[str, list[Entry]]
    """An entry for each attack, and then the worst. The best worst case comes first."""
    baselines: dict[str, Entry]
    floor: float
    """For an app's metric, the value below which all colours are alike."""
    worst_cases: dict[str, WorstCase]
    fixed_scales: bool
    """Whether some attack ran at a scale that was not searched, and nowhere at its worst."""
    has_backdoor: bool
    has_recall: bool

    @property
    def worst_label(self) -> str:
        return WORST_FIXED if self.fixed_scales else WORST

    @property
    def clean(self) -> int | None:
        """The place among the attacks of the runs that meet none. The baselines belong there."""
        names = (name for name in (NO_FAULTS, NO_ATTACK) if name in self.attacks)
        return next(map(self.attacks.index, names), None)

    @classmethod
    def of(cls, panels: Sequence[Panel]) -> Self:
        runs = [run for panel in panels for series in panel.series for run in series.runs]
        metric = metric_of(runs)
        columns = [{series.label: series for series in panel.methods} for panel in panels]
        backdoors = list(filter(_has_backdoor, columns))
        harmful = [c for c in columns if not next(iter(c.values())).runs[0].is_harmless] or columns
        methods, worst_cases = {}, {}
        for label in dict.fromkeys(label for column in columns for label in column):
            entries = [Entry.of(column.get(label), metric, _ACCURACY) for column in columns]
            # A method that was not run with no attack, or under silence, lacks nothing.
            due = [column.get(label) for column in columns if label in column or column in harmful]
            methods[label] = [*entries, _worst([Entry.of(s, metric, _ACCURACY) for s in due])]
            at = int(np.argmin(np.nan_to_num([entry.value for entry in entries], nan=math.inf)))
            worst_cases[label] = WorstCase(
                panels[at].attack,
                columns[at].get(label),
                _worst([Entry.of(series, RECALL, _RECALL) for series in due]),
                _worst([Entry.of(series, metric, _WORST_NODE) for series in due]),
                _worst([Entry.of(c.get(label), metric, _BACKDOOR) for c in backdoors], max, "≥ "),
            )
        ranked = sorted(
            methods, key=lambda label: -np.nan_to_num(methods[label][-1].value, nan=-1e300)
        )
        return cls(
            panels[0].setting,
            metric,
            [panel.attack for panel in panels],
            {label: methods[label] for label in ranked},
            {each.label: Entry.of(each, metric, _ACCURACY) for each in panels[0].baselines},
            floor_of(runs),
            worst_cases,
            bool(unsearched(panels)),
            bool(backdoors),
            any(run.has_recall for run in runs),
        )


def unsearched(panels: Sequence[Panel]) -> list[str]:
    """Return the attacks that some method met only at default or fixed scales."""
    runs = [(p.setting, s.label, run) for p in panels for s in p.methods for run in s.measured]
    alike = grouped(runs, lambda each: (each[2].keys["attack"], *each[:2]))
    fixed = (key[0] for key, group in alike.items() if all(run.fixed_scale for *_, run in group))
    return list(dict.fromkeys(fixed))


def _has_backdoor(column: Mapping[str, Series]) -> bool:
    runs = (run for series in column.values() for run in series.runs if not run.faultless)
    return any("backdoor_success" in run.summary for run in runs)


def _worst(entries: Sequence[Entry], pick: Callable[..., Entry] = min, sign: str = "≤ ") -> Entry:
    known = [entry for entry in entries if not math.isnan(entry.value)]
    if not known:
        return Entry(math.nan, NOTHING, NOTHING)
    worst, bound = pick(known, key=lambda entry: entry.value), sign * (len(known) < len(entries))
    is_final = all(entry.is_final for entry in entries)
    return Entry(worst.value, bound + worst.brief, bound + worst.full, worst.deviation, is_final)


def heat_map(matrix: Matrix) -> Figure:
    metric, count = matrix.metric, len(matrix.attacks)
    # The worst cases and the baselines stand a little apart. A baseline meets no attack.
    worst = [matrix.worst_label, WORST_NODE, *[BACKDOOR] * matrix.has_backdoor]
    xs = [*range(count), *(count + 0.25 + place for place in range(len(worst)))]
    rows = len(matrix.methods)
    ys = [*range(rows), *(rows + 0.25 + place for place in range(len(matrix.baselines)))]
    boxes: list[tuple[float, float, Entry]] = [
        (x, y, entry)
        for y, label in enumerate(matrix.methods)
        for x, entry in zip(xs, _row(matrix, label), strict=True)
    ]
    labels, clean = [*matrix.attacks, *worst], matrix.clean
    if clean is None and matrix.baselines:
        clean, xs, labels = -1, [*xs, -1], [*labels, NO_FAULTS]
    for y, entry in zip(ys[rows:], matrix.baselines.values(), strict=True):
        boxes.append((clean or 0, y, entry))

    names = [shortened(name, 40) for name in [*matrix.methods, *matrix.baselines]]
    attacks = [shortened(name, 30) for name in labels]
    width = 1.1 + 0.06 * max(map(len, names)) + (0.48 if metric.is_share else 0.62) * len(xs)
    height = 0.6 + 0.04 * max(map(len, attacks)) + 0.25 * max(len(ys), 4)
    figure = Figure(figsize=(max(width, 3.4), height), layout="constrained")
    axes = figure.add_subplot(title=wrapped(matrix.setting, int(9 * width)))
    colours = colormaps["cividis"]
    low, high = _colour_range(matrix, [entry.value for *_, entry in boxes])
    for x, y, entry in boxes:
        share = float(np.clip((entry.value - low) / (high - low), 0, 1))
        fill = "#eeeeee" if math.isnan(share) else colours(share)
        axes.barh(y, 1, 1, left=x - 0.5, color=fill, edgecolor="white", linewidth=0.8)
        ink = "white" if share < 0.5 else "black"
        weight = "bold" if x == xs[count] else "normal"
        axes.text(x, y, entry.brief, ha="center", va="center", size=7, color=ink, weight=weight)
    axes.set(xlim=(min(xs) - 0.5, max(xs) + 0.5), ylim=(ys[-1] + 0.5, -0.5))
    axes.set_xticks(xs, attacks, rotation=35, ha="right", rotation_mode="anchor")
    axes.set_yticks(ys, names)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    scale = ScalarMappable(Normalize(low * metric.scale, high * metric.scale), colours)
    extend = "neither" if metric.is_share else "min"
    label = shortened(metric.label, 24)
    figure.colorbar(scale, ax=axes, label=label, aspect=max(12, 2 * len(ys)), extend=extend)
    return figure


def _row(matrix: Matrix, label: str) -> list[Entry]:
    """A backdoor's colour is that of the share that it fails on, so that dark is always bad."""
    worst, whole = matrix.worst_cases[label], 1 if matrix.metric.is_share else math.nan
    backdoor = replace(worst.backdoor, value=whole - worst.backdoor.value)
    return [*matrix.methods[label], worst.node, *[backdoor] * matrix.has_backdoor]


def _colour_range(matrix: Matrix, values: Sequence[float]) -> tuple[float, float]:
    if matrix.metric.is_share or not matrix.metric.of_app:
        return 0, 1
    shown = [max(value, matrix.floor) for value in values if math.isfinite(value)] or [0]
    low, high = min(shown), max(shown)
    return (low, high) if low < high else (high - (abs(high) or 1), high)
