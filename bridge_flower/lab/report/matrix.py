"""One setting's final accuracy for each method and attack, with each method's worst case."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Self

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from bridge_flower.common.text import shortened
from bridge_flower.lab.report.entry import Entry, lowest
from bridge_flower.lab.report.measures import RECALL, Metric, floor_of, metric_of
from bridge_flower.lab.report.panels import NO_ATTACK, NO_FAULTS, Panel, Series, grouped
from bridge_flower.lab.report.style import wrapped
from bridge_flower.lab.report.success import Success
from bridge_flower.lab.table import BACKDOOR, BACKDOOR_BASELINE, WORST_NODE
from bridge_flower.runtime.results.backdoor.figures import NOT_TESTED

WORST, WORST_FIXED = "Worst case", "Worst at fixed scales"
_ACCURACY, _WORST_NODE = methodcaller("lowest", "accuracy"), methodcaller("lowest", "accuracy_min")
_RECALL = methodcaller("lowest_recall")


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
    backdoor: Success
    """The one that is most above its baseline."""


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
        backdoors = [c for c, panel in zip(columns, panels, strict=True) if panel.has_backdoor]
        harmful = [c for c in columns if not next(iter(c.values())).runs[0].is_harmless] or columns
        methods, worst_cases = {}, {}
        for label in dict.fromkeys(label for column in columns for label in column):
            entries = [Entry.of(column.get(label), metric, _ACCURACY) for column in columns]
            # A method that was not run with no attack, or under silence, lacks nothing.
            due = [column.get(label) for column in columns if label in column or column in harmful]
            methods[label] = [*entries, lowest([Entry.of(s, metric, _ACCURACY) for s in due])]
            at = int(np.argmin(np.nan_to_num([entry.value for entry in entries], nan=math.inf)))
            worst_cases[label] = WorstCase(
                panels[at].attack,
                columns[at].get(label),
                lowest([Entry.of(series, RECALL, _RECALL) for series in due]),
                lowest([Entry.of(series, metric, _WORST_NODE) for series in due]),
                Success.worst([Success.of(c.get(label)) for c in backdoors or [{}]])[1],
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


def heat_map(matrix: Matrix) -> Figure:
    metric, count = matrix.metric, len(matrix.attacks)
    # The worst cases and the baselines stand a little apart. A baseline meets no attack.
    worst = [matrix.worst_label, WORST_NODE, *[BACKDOOR, BACKDOOR_BASELINE] * matrix.has_backdoor]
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
        text = entry.brief.replace(NOT_TESTED, "not\ntested")
        axes.text(x, y, text, ha="center", va="center", size=7, color=ink, weight=weight)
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
    """A backdoor's colour is the reverse of its excess, so that dark is always bad."""
    worst, whole = matrix.worst_cases[label], 1 if matrix.metric.is_share else math.nan
    backdoor = worst.backdoor
    success = replace(backdoor.success, value=whole - backdoor.excess.value)
    baseline = replace(backdoor.baseline, value=math.nan)
    return [*matrix.methods[label], worst.node, *[success, baseline] * matrix.has_backdoor]


def _colour_range(matrix: Matrix, values: Sequence[float]) -> tuple[float, float]:
    if matrix.metric.is_share or not matrix.metric.of_app:
        return 0, 1
    shown = [max(value, matrix.floor) for value in values if math.isfinite(value)] or [0]
    low, high = min(shown), max(shown)
    return (low, high) if low < high else (high - (abs(high) or 1), high)
