"""How the figures look."""

import math
import textwrap
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import Formatter, LogLocator, MaxNLocator, NullLocator

from bridge_flower.algorithms.catalogue import ALGORITHMS
from bridge_flower.common.text import shortened
from bridge_flower.lab.report.panels import Panel, Series

WIDTH = 7.0
"""Inches: the text of a two-column paper."""

# Paul Tol's "muted" scheme, whose colours stay apart for colour-blind readers.
_COLOURS = (
    *("#117733", "#332288", "#88CCEE", "#DDCC77", "#AA4499"),
    *("#CC6677", "#999933", "#44AA99", "#882255"),
)
_MARKERS = "osD^vP*h"  # eight against nine colours, so that no pair comes twice
_DASHES = ("-", (0, (5, 1.5)), (0, (4, 1, 1, 1)), (0, (2, 1)), (0, (6, 1, 1, 1, 1, 1)))
_BASELINES: dict[str, dict[str, Any]] = {
    "dgd": {"color": "black", "linestyle": (0, (4, 2.5)), "linewidth": 1.0, "zorder": 3},
    "local": {"color": "#666666", "linestyle": (0, (1, 1.5)), "linewidth": 1.4, "zorder": 3},
}
_SETTINGS: dict[str, Any] = {
    "text.parse_math": False,  # a name with dollar signs is no formula
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 7.5,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.frameon": False,
    "legend.handlelength": 2.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "grid.linewidth": 0.4,
    "grid.color": "#dddddd",
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
}
PAPER: list[Any] = ["default", _SETTINGS]
"""Matplotlib's style for every figure of a report, whatever the user's own settings are."""

Looks = dict[str, dict[str, Any]]


def looks_of(panels: Iterable[Panel]) -> Looks:
    """Give each series a line. An algorithm's colour is the same in every report."""
    looks: Looks = {}
    names = list(ALGORITHMS)
    taken: list[str] = []
    for series in (series for panel in panels for series in panel.series):
        name = series.algorithm
        if series.baseline:
            looks[series.label] = _BASELINES[name]
        elif series.label not in looks:
            place = names.index(name) if name in names else zlib.crc32(name.encode())
            colour = _COLOURS[place % len(_COLOURS)]
            before = taken.count(colour)
            taken.append(colour)
            twins = sum(label.split(" (")[0] == name for label in looks)
            looks[series.label] = {
                "color": colour,
                "marker": _MARKERS[(place + twins) % len(_MARKERS)],
                "linestyle": _DASHES[before % len(_DASHES)],
            }
    return looks


def sheet(panels: Sequence[Panel], extra_height: float = 0) -> tuple[Figure, list[Axes]]:
    """Return a figure with titled axes for each panel."""
    columns = len(panels) if len(panels) < 3 else 2 if len(panels) == 4 else 3
    rows = math.ceil(len(panels) / columns)
    width, height = {1: (4.8, 2.9), 2: (WIDTH, 2.5), 3: (WIDTH, 2.0)}[columns]
    figure = Figure(figsize=(width, rows * (height + extra_height)), layout="constrained")
    all_axes = [figure.add_subplot(rows, columns, place + 1) for place in range(len(panels))]
    for axes, panel in zip(all_axes, panels, strict=True):
        lines = [wrapped(line, 50 if columns < 3 else 28) for line in panel.title.split("\n")]
        axes.set_title("\n".join(lines))
        axes.grid()
        axes.set_axisbelow(True)
    return figure, all_axes


def add_legend(figure: Figure, shown: Iterable[Series], looks: Looks) -> None:
    """Put one legend below the panels, and make room for it."""
    ordered = sorted(shown, key=lambda series: series.baseline)
    labels = list(dict.fromkeys(series.label for series in ordered))
    if not labels:
        return
    texts = [shortened(label, 60) for label in labels]
    fitting = max(1, int(figure.get_figwidth() / (0.55 + 0.058 * max(map(len, texts)))))
    rows = math.ceil(len(labels) / fitting)
    handles = [Line2D([], [], **looks[label]) for label in labels]
    figure.legend(handles, texts, loc="outside lower center", ncols=math.ceil(len(labels) / rows))
    figure.set_figheight(figure.get_figheight() + 0.1 + 0.16 * rows)


def log_ticks(axis: Axis, formatter: Formatter | str = "{x:g}") -> None:
    """Label a logarithmic axis in plain text, more finely the less it spans."""
    low, high = sorted(axis.get_view_interval())
    decades = math.log10(high / low)
    if decades < 0.8:
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    else:
        axis.set_major_locator(LogLocator(subs=(1, 3) if decades < 2.2 else (1,), numticks=6))
    axis.set_major_formatter(formatter)
    axis.set_minor_locator(NullLocator())


def wrapped(text: str, width: int) -> str:
    return textwrap.fill(shortened(text, 4 * width), width, break_on_hyphens=False)
