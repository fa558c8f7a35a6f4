"""The picture of a graph, with its weak spot marked."""

import warnings
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.topology.condition.decide import Answer
from bridge_flower.topology.condition.links import Edge, Links
from bridge_flower.topology.condition.splits import Split

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_LABELS, _MOST_SPRINGS, _MOST_ARROWS, _MOST_EDGES = 80, 200, 150, 1_500
_GROUPS = {
    "other nodes": ("#b8bec6", "o"),
    "faulty": ("#222222", "X"),
    "one side": ("#e69f00", "o"),
    "other side": ("#56b4e9", "o"),
}


def draw_check(
    links: Links,
    names: Sequence[Hashable],
    b: int,
    min_neighbours: int,
    answer: Answer,
    added: Sequence[Edge],
) -> "Figure":
    # A bare Figure needs no display, and leaves the user's pyplot state alone.
    from matplotlib.figure import Figure

    warnings.filterwarnings("ignore", "Glyph .* missing")  # the text and the JSON have the names
    figure = Figure(figsize=(10, 8), dpi=110)
    axes = figure.add_axes((0.03, 0.1, 0.94, 0.8))
    axes.set_axis_off()
    figure.suptitle(f"b={b}: {answer.verdict}\n{answer.reason}")

    group = np.zeros(len(links), np.intp)
    for number, nodes in enumerate(answer.split or (), 1):
        group[nodes] = number
    places = _layout(links, group, answer.split)
    size = float(np.clip(9_000 / len(links), 4, 200))

    edges = np.column_stack([links.hears.indices, np.repeat(np.arange(len(links)), links.degrees)])
    edges = edges if links.directed else edges[edges[:, 0] < edges[:, 1]]
    sender, listener = group[edges.T]
    weak = (sender != listener) & (sender != 1) & (listener != 1)
    if links.directed:
        weak &= listener > 1
    for label, chosen, style in (
        ("edges", edges[~weak], {"color": "#9aa1a9", "lw": 0.5, "alpha": 0.45}),
        ("edges that a side may drop", edges[weak], {"color": "#d7191c", "lw": 1.3}),
        ("edges to add", np.array(added), {"color": "#009e73", "lw": 1.2, "ls": "--"}),
    ):
        _draw_edges(axes, places, chosen, links.directed, label, style)

    for number, (label, (colour, marker)) in enumerate(_GROUPS.items()):
        if count := np.count_nonzero(members := group == number):
            label = f"{label if answer.split else 'nodes'} ({count:,})"
            area = max(size, 60) if count < 20 else size
            x, y = places[members].T
            axes.scatter(x, y, s=area, c=colour, marker=marker, label=label, zorder=3)
    short = links.degrees < min_neighbours
    if short.any():
        label = f"fewer than {min_neighbours} neighbours ({short.sum():,})"
        ring: dict[str, Any] = {"facecolors": "none", "edgecolors": "#7b3294", "zorder": 4}
        x, y = places[short].T
        axes.scatter(x, y, s=2.5 * size, label=label, **ring)

    for node in _labelled(links, answer.split):
        name = str(names[node])
        axes.annotate(
            name if len(name) <= 24 else f"{name[:11]}…{name[-12:]}",
            places[node],
            xytext=(0, 3 + size**0.5 / 2),
            textcoords="offset points",
            ha="center",
            fontsize=8,
            parse_math=False,
            usetex=False,
            zorder=5,
        )
    figure.legend(loc="lower center", ncols=3, frameon=False, fontsize=9)
    return figure


def _labelled(links: Links, split: Split | None) -> Sequence[int]:
    if len(links) <= _MOST_LABELS:
        return range(len(links))
    return [node for nodes in split or () if len(nodes) <= 20 for node in nodes]


def _layout(links: Links, group: Indices, split: Split | None) -> Vector:
    """Set the sides of a split apart, with the faulty above the gap and the rest below it."""
    if not split:
        return _spread(links)
    places = np.zeros((len(links), 2))
    for number, centre in enumerate([(0, -1.5), (0, 1.2), (-1.7, 0), (1.7, 0)]):
        if len(nodes := np.flatnonzero(group == number)):
            disc = centre + _disc(len(nodes)) * (1 if number > 1 else 0.4)
            # Those that hear most outsiders face the gap, so that their edges cross no side.
            outward = nodes[np.argsort(-links.heard_from(group != number)[nodes], kind="stable")]
            places[outward] = disc[np.argsort(np.linalg.norm(disc, axis=1))]
    return places


def _spread(links: Links) -> Vector:
    if 2 < len(links) <= _MOST_SPRINGS:
        graph = nx.from_scipy_sparse_array(links.hears)
        return np.array(list(nx.spring_layout(graph, weight=None, seed=0).values()))
    # Springs take too long here. Averaging, too, draws neighbours together.
    places = np.random.default_rng(0).standard_normal((len(links), 2), np.float32)
    for _ in range(min(500, 10**8 // (links.hears.nnz + len(links)))):
        places += links.hears @ places / np.maximum(links.degrees, 1)[:, None].astype(np.float32)
        places = np.linalg.qr(places - places.mean(0))[0]
    return places if len(links) > 2 else _disc(len(links))


def _disc(count: int) -> Vector:
    """Return evenly spread points: on a circle if they are few, and else as a sunflower's seeds."""
    steps = np.arange(count)
    if count <= 40:
        points = np.exp(2j * np.pi * (steps + 0.25) / count) * min(1, (count - 1) / 5)
    else:
        points = np.exp(1j * np.pi * (3 - 5**0.5) * steps) * np.sqrt((steps + 0.5) / count)
    return np.column_stack([points.real, points.imag])


def _draw_edges(
    axes: "Axes", places: Vector, edges: Indices, directed: bool, label: str, style: dict[str, Any]
) -> None:
    from matplotlib.collections import LineCollection

    if not (count := len(edges)):
        return
    if count > _MOST_EDGES:
        edges = edges[np.random.default_rng(0).choice(count, _MOST_EDGES, replace=False)]
    if count > _MOST_ARROWS:
        style = style | {"lw": 0.4, "alpha": 0.3}
    shown = f"{len(edges):,} of " * (len(edges) < count)
    axes.add_collection(
        LineCollection(list(places[edges]), label=f"{label} ({shown}{count:,})", **style)
    )
    if directed and count <= _MOST_ARROWS:
        start, end = places[edges.T]
        heads: dict[str, Any] = {"pivot": "tip", "width": 0.002, "headwidth": 5, "scale": 80}
        way = (end - start) / np.maximum(np.linalg.norm(end - start, axis=1, keepdims=True), 1e-9)
        axes.quiver(
            *(0.15 * start + 0.85 * end).T, *way.T, angles="xy", color=style["color"], **heads
        )
