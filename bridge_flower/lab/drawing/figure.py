"""A graph as a Matplotlib figure, in the live page's colours and shapes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from bridge_flower.common import Vector
from bridge_flower.common.text import shortened
from bridge_flower.lab.drawing.graph import Drawing, Tone

_MARKS: dict[Tone, tuple[str, str]] = {
    "good": ("#1f8a80", "o"),
    "warning": ("#c07a00", "^"),
    "bad": ("#cc2f55", "D"),
    "absent": ("#8d8f9b", "o"),
    "plain": ("#332288", "o"),
}
_MOST_ARROWS, _SHORT_NAME, _LONGEST_NAME = 150, 6, 24
_TEXT: dict[str, Any] = {"textcoords": "offset points", "va": "center", "rotation_mode": "anchor"}
_TEXT |= {"size": "small", "zorder": 5, "parse_math": False, "usetex": False}  # it is no formula


def draw_graph(drawing: Drawing, inches: float) -> Figure:
    # A bare Figure needs no display, and leaves the user's pyplot state alone.
    figure, nodes = Figure(figsize=(inches, inches), dpi=120), drawing.nodes
    axes = figure.add_axes((0.02, 0.1, 0.96, 0.82), aspect="equal", adjustable="datalim")
    axes.set_axis_off()
    points = np.array([(node.x, node.y) for node in nodes])
    for tone, label in drawing.edge_legend.items():
        if ends := [(edge.one, edge.other) for edge in drawing.edges if edge.tone == tone]:
            _draw_edges(axes, points[ends], tone, label, drawing.directed)
    area = inches**2 * float(np.clip(120 / len(nodes), 0.05, 2.5))
    for tone, label in drawing.node_legend.items():
        if len(chosen := points[[node.tone == tone for node in nodes]]):
            size = max(area, 0.7 * inches**2) if len(chosen) < 20 else area  # a few must show
            (x, y), (colour, shape) = chosen.T, _MARKS[tone]
            axes.scatter(x, y, size, colour, marker=shape, label=label, linewidths=0, zorder=3)
    if len(ringed := points[[node.ringed for node in nodes]]):
        (x, y), label, colour = ringed.T, drawing.ring_legend, _MARKS["bad"][0]
        axes.scatter(x, y, 3.5 * area, "none", edgecolors=colour, label=label, zorder=4)
    names = {node: shortened(nodes[node].label, _LONGEST_NAME) for node in drawing.named}
    _draw_names(axes, points, names, gap=4 + area**0.5)
    figure.legend(loc="lower center", ncols=3, frameon=False, columnspacing=1)
    return figure


def _draw_edges(axes: Axes, segments: Vector, tone: Tone, label: str, directed: bool) -> None:
    """The more they are, the fainter."""
    colour, crowd = _MARKS["absent" if tone == "plain" else tone][0], len(segments) ** 0.5
    width, alpha = np.clip(4 / crowd, 0.45, 1.3), min(0.6 if tone == "plain" else 1, 10 / crowd)
    look = {"color": colour, "lw": width, "alpha": alpha, "ls": "--" if tone == "warning" else "-"}
    axes.add_collection(LineCollection(list(segments), label=label, **look))
    if directed and len(segments) <= _MOST_ARROWS:
        start, end = segments.swapaxes(0, 1)
        heads: dict[str, Any] = {"pivot": "tip", "width": 0.002, "headwidth": 5, "scale": 80}
        way = (end - start) / np.maximum(np.linalg.norm(end - start, axis=1, keepdims=True), 1e-9)
        axes.quiver(*(0.15 * start + 0.85 * end).T, *way.T, angles="xy", color=colour, **heads)


def _draw_names(axes: Axes, points: Vector, names: dict[int, str], gap: float) -> None:
    """Around a circle they lie outside it. Long ones point outwards, or they would run together."""
    radii, longest = np.linalg.norm(points, axis=1), max(map(len, names.values()), default=0)
    is_circle = np.isin(radii.round(2), (0, 1)).all()
    axes.margins(0.08 + 0.025 * longest * is_circle)
    for node, name in names.items():
        x, y = points[node] if is_circle and radii[node] else (0, 1)
        turn: dict[str, Any] = {"ha": "center"}
        if is_circle and radii[node] and longest > _SHORT_NAME:
            side, upright = ("left", y) if x >= 0 else ("right", -y)
            turn = {"ha": side, "rotation": np.degrees(np.arctan2(upright, abs(x)))}
        axes.annotate(name, points[node], (gap * x, gap * y), **_TEXT, **turn)
