"""Figures of lines: a mean over the seeds, in a band from the least to the greatest."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from bridge_flower.common import Vector
from bridge_flower.common.text import shortened
from bridge_flower.lab.report.measures import Metric, floor_of, mean
from bridge_flower.lab.report.panels import Panel, Series, grouped
from bridge_flower.lab.report.rates import losses_along, slope, slope_text
from bridge_flower.lab.report.shares import points_of
from bridge_flower.lab.report.style import Looks, add_legend, log_ticks, sheet

SCALAR_BYTES = 4
_LOG_BEYOND = 20
"""The ratio between two methods' bytes from which a linear axis would hide the thrifty one."""
_LOWEST_R2 = -1.0
_HOLLOW: dict[str, Any] = {"linestyle": "", "markerfacecolor": "white", "zorder": 4}
_BARS_WIDTH = 6
"""In percent of the axis."""
_LABELS = {"consensus_distance": "Consensus distance", "loss": "Test loss"}


def accuracy_by_round(panels: Sequence[Panel], looks: Looks) -> Figure:
    figure, all_axes = sheet(panels)
    for axes, panel in zip(all_axes, panels, strict=True):
        for series in _measured([panel]):
            _curve(axes, series, looks, "round", "accuracy", panel.metric.scale)
        _accuracy_axis(axes, panel)
        _round_axis(axes)
    return _finished(figure, all_axes, panels, looks)


def backdoor_by_round(panels: Sequence[Panel], looks: Looks) -> Figure:
    figure, all_axes = sheet(panels)
    for axes, panel in zip(all_axes, panels, strict=True):
        for series in panel.methods:
            if not (backdoors := series.followed):
                continue
            look = looks[series.label]
            curves = [backdoor.by_round for backdoor in backdoors]
            x = np.array([at for at in curves[0] if all(at in curve for curve in curves)])
            values = 100 * np.array([[curve[at] for at in x] for curve in curves])
            axes.plot(x, values.mean(axis=0), label=series.label, markevery=0.2, **look)
            _band(axes, x, values.min(axis=0), values.max(axis=0), look)
            if baselines := [b.baseline for b in backdoors if b.baseline is not None]:
                level = 100 * float(np.mean(baselines))
                axes.axhline(level, color=look["color"], linestyle=":", linewidth=0.8)
        axes.set(ylim=(-2, 102), ylabel="Backdoor success (%)")
        for stop in filter(
            None, map(int, str(panel.methods[0].runs[0].keys["attack-stop"]).split(","))
        ):
            axes.axvline(stop, color="grey", linewidth=0.8)
        _round_axis(axes)
    return _finished(figure, all_axes, panels, looks)


def accuracy_by_bytes(panels: Sequence[Panel], looks: Looks) -> Figure:
    figure, all_axes = sheet(panels, extra_height=0.35)
    for axes, panel in zip(all_axes, panels, strict=True):
        totals = [mean(s.finals("bytes_sent")) for s in _measured([panel]) if not s.diverged]
        logarithmic = max(totals, default=0) > _LOG_BEYOND * min(filter(None, totals), default=0)
        axes.set_xscale("log" if logarithmic else "linear")
        for series in _measured([panel]):
            if series.finals("bytes_sent").any():
                _curve(axes, series, looks, "bytes_sent", "accuracy", panel.metric.scale)
            else:
                level = mean(series.finals("accuracy")) * panel.metric.scale
                axes.axhline(level, label=series.label, markevery=[], **looks[series.label])
        _accuracy_axis(axes, panel)
        axes.set_xlabel("Bytes sent")
        scalars = axes.secondary_xaxis(
            "top", (lambda x: np.divide(x, SCALAR_BYTES), lambda x: np.multiply(x, SCALAR_BYTES))
        )
        scalars.set_xlabel("Scalars sent", fontsize=7)
        scalars.set_xlim(*np.divide(axes.get_xlim(), SCALAR_BYTES))
        for axis, unit in ((axes.xaxis, "B"), (scalars.xaxis, "")):
            axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
            axis.set_major_formatter(formatter := EngFormatter(unit))
            if logarithmic:
                log_ticks(axis, formatter)
    return _finished(figure, all_axes, panels, looks)


def worst_by_share(panels: Sequence[Panel], looks: Looks) -> Figure:
    figure, all_axes = sheet(panels, extra_height=0.3)
    for axes, panel in zip(all_axes, panels, strict=True):
        ticks, lines, metric = set(), _measured([panel]), panel.metric
        widest = max(point.share for series in lines for point in points_of(series))
        for place, series in enumerate(lines):
            look = looks[series.label]
            points = [point for point in points_of(series) if point.series.measured]
            ticks |= set(shares := [100 * point.share for point in points])
            # The lines are shifted a little, or their bars would hide each other.
            x = np.add(shares, _BARS_WIDTH * widest * ((place + 0.5) / len(lines) - 0.5))
            seeds = [_shown(metric.scale * point.values, "linear") for point in points]
            y, least, greatest = np.array([[v.mean(), v.min(), v.max()] for v in seeds]).T
            axes.plot(x, y, label=series.label, **look)
            axes.vlines(x, least, greatest, look["color"], linewidth=0.7, alpha=0.7)
            open_ended = [not point.is_whole for point in points]
            axes.plot(x[open_ended], y[open_ended], **look | _HOLLOW)
            diverged = [point.series.diverged for point in points]
            _cross(axes, x[diverged], y[diverged], look)
        _accuracy_axis(axes, panel)
        label = f"Worst-case {shortened(metric.name, 24)}" + " (%)" * metric.is_share
        axes.set(xlabel="Share of the nodes that attack", ylabel=label)
        if len(ticks) <= 7:
            axes.set_xticks(sorted(ticks))
        axes.xaxis.set_major_formatter("{x:.3g}%")
    return _finished(figure, all_axes, panels, looks)


def decay_by_round(column: str, log_rounds: bool, panels: Sequence[Panel], looks: Looks) -> Figure:
    """Draw the loss or the consensus distance, on a logarithmic axis."""
    figure, all_axes = sheet(panels)
    for axes, panel in zip(all_axes, panels, strict=True):
        axes.set(ylabel=_LABELS[column], yscale="log", xscale="log" if log_rounds else "linear")
        for series in _measured([panel]):
            _curve(axes, series, looks, "round", column)
        _round_axis(axes)
        log_ticks(axes.yaxis)
    return _finished(figure, all_axes, panels, looks)


def loss_by_key(key: str, panels: Sequence[Panel], looks: Looks) -> Figure:
    # Each panel has a legend of its own, for the slopes.
    most = max(len(panel.series) for panel in panels)
    columns = 2 if len(panels) == 1 else 1
    figure, all_axes = sheet(panels, extra_height=0.15 * most / columns)
    for axes, panel in zip(all_axes, panels, strict=True):
        axes.set(xscale="log", yscale="log", xlabel=key, ylabel="Final test loss")
        lines, texts, ticks = [], [], set()
        for series in panel.series:
            x, means, least, greatest = losses_along(series, key)
            lines += axes.plot(x, _shown(means, "log"), **looks[series.label])
            _band(axes, x, least, greatest, looks[series.label])
            texts.append(f"{shortened(series.label, 24)}: slope {slope_text(slope(x, means))}")
            ticks |= set(x.tolist())
        log_ticks(axes.xaxis)
        log_ticks(axes.yaxis)
        if len(ticks) <= 7:
            axes.set_xticks(sorted(ticks))
        axes.legend(lines, texts, loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=columns)
    return figure


def _measured(panels: Iterable[Panel]) -> list[Series]:
    return [series for panel in panels for series in panel.series if series.measured]


def _curve(
    axes: Axes, series: Series, looks: Looks, across: str, column: str, scale: int = 1
) -> None:
    look, values = looks[series.label], scale * series.curves(column)
    x = _shown(series.curves(across).mean(axis=0), axes.get_xscale())
    y = _shown(values.mean(axis=0), axes.get_yscale())
    if not len(drawn := np.flatnonzero(np.isfinite(x + y))):
        return
    # Markers are staggered, so that lines that coincide still show.
    step = max(1, len(drawn) // 5)
    marked = drawn[list(looks).index(series.label) % step :: step].tolist()
    axes.plot(x, y, label=series.label, markevery=marked, **look)
    if len(values) > 1:
        _band(axes, x, values.min(axis=0), values.max(axis=0), look)
    if series.diverged:
        _cross(axes, x[drawn[-1:]], y[drawn[-1:]], look)


def _cross(axes: Axes, x: Vector, y: Vector, look: dict[str, Any]) -> None:
    axes.plot(x, y, "X", color=look["color"], markersize=7, markeredgecolor="white", zorder=4)


def _band(axes: Axes, x: Vector, least: Vector, greatest: Vector, look: dict[str, Any]) -> None:
    least, greatest = (_shown(edge, axes.get_yscale()) for edge in (least, greatest))
    axes.fill_between(x, least, greatest, color=look["color"], alpha=0.16, linewidth=0)


def _shown(values: Vector, scale: str) -> Vector:
    """Leave out what an axis cannot hold."""
    return np.where((abs(values) < 1e40) & ((values > 0) | (scale != "log")), values, np.nan)


def _accuracy_axis(axes: Axes, panel: Panel) -> None:
    metric: Metric = panel.metric
    axes.set_ylabel(shortened(metric.label, 36))
    if metric.is_share:
        axes.set_ylim(0, 100)
    elif metric.of_app:
        floor, top = floor_of(r for series in panel.series for r in series.runs), axes.dataLim.y1
        if axes.dataLim.y0 < floor:
            axes.set_ylim(floor, top + 0.05 * (top - floor))
    elif any(mean(series.finals("accuracy")) > _LOWEST_R2 for series in _measured([panel])):
        # R² has no floor, and one ruined method would flatten all the others.
        axes.set_ylim(max(axes.dataLim.y0 - 0.03, _LOWEST_R2), 1.02)
    else:
        axes.set_yscale("symlog")
        axes.yaxis.set_major_formatter("{x:g}")


def _round_axis(axes: Axes) -> None:
    axes.set_xlabel("Round")
    if axes.get_xscale() == "log":
        log_ticks(axes.xaxis)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))


def _finished(
    figure: Figure, all_axes: list[Axes], panels: Sequence[Panel], looks: Looks
) -> Figure:
    for row in grouped(all_axes, lambda axes: axes.get_position().y0).values():
        if len({axes.get_ylabel() for axes in row}) == 1:
            for axes in row[1:]:
                axes.set_ylabel("")
    drawn = {line.get_label() for axes in all_axes for line in axes.get_lines()}
    add_legend(figure, [s for s in _measured(panels) if s.label in drawn], looks)
    return figure
