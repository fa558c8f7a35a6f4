"""The picture of a graph, with its weak spot marked."""

import warnings
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.lab.drawing.graph import Drawing, Edge, Node, Tone, circle, places
from bridge_flower.topology.condition.decide import Answer
from bridge_flower.topology.condition.links import Links

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_EDGES = 1_500
_GROUPS = ("other nodes", "faulty", "one side", "other side")
_TONES: tuple[Tone, ...] = ("absent", "bad", "good", "plain")
_FAULTY = 1


def draw_check(
    links: Links,
    names: Sequence[Hashable],
    b: int,
    min_neighbours: int,
    answer: Answer,
    added: Sequence[tuple[int, int]],
) -> "Figure":
    from bridge_flower.lab.drawing.figure import draw_graph  # only a picture needs Matplotlib

    warnings.filterwarnings("ignore", "Glyph .* missing")  # the text and the JSON have the names
    group = np.zeros(len(links), np.intp)
    for number, members in enumerate(answer.split or (), 1):
        group[members] = number
    edges = np.column_stack([links.hears.indices, np.repeat(np.arange(len(links)), links.degrees)])
    edges = edges if links.directed else edges[edges[:, 0] < edges[:, 1]]
    points = _apart(links, group).tolist() if answer.split else places(len(links), edges)
    short = links.degrees < min_neighbours
    rows = zip(names, group.tolist(), points, short.tolist(), strict=True)
    drawing = Drawing(
        [Node(str(name), _TONES[n], "", x, y, ringed) for name, n, (x, y), ringed in rows],
        ring_legend=f"fewer than {min_neighbours} neighbours ({short.sum():,})",
        directed=links.directed,
    )
    for tone, label, count in zip(_TONES, _GROUPS, np.bincount(group), strict=False):
        drawing.node_legend[tone] = f"{label if answer.split else 'nodes'} ({count:,})"

    sender, listener = group[edges.T]
    weak = (sender != listener) & (sender != _FAULTY) & (listener != _FAULTY)
    if links.directed:
        weak &= listener > _FAULTY
    _add_edges(drawing, edges[~weak], "plain", "edges")
    _add_edges(drawing, edges[weak], "bad", "edges that a side may drop")
    _add_edges(drawing, np.array(added), "warning", "edges to add")
    figure = draw_graph(drawing, inches=9)
    figure.suptitle(f"b={b}: {answer.verdict}\n{answer.reason}", wrap=True)
    return figure


def _add_edges(drawing: Drawing, edges: Indices, tone: Tone, label: str) -> None:
    if (count := len(edges)) > _MOST_EDGES:
        edges = edges[np.random.default_rng(0).choice(count, _MOST_EDGES, replace=False)]
    drawing.edges += [Edge(one, other, tone) for one, other in edges.tolist()]
    shown = f"{len(edges):,} of " * (len(edges) < count)
    drawing.edge_legend[tone] = f"{label} ({shown}{count:,})"


def _apart(links: Links, group: Indices) -> Vector:
    """Set the sides of a split apart, with the faulty above the gap and the rest below it."""
    points = np.zeros((len(links), 2))
    for number, centre in enumerate([(0, -1.5), (0, 1.4), (-1.5, 0), (1.5, 0)]):
        if len(nodes := np.flatnonzero(group == number)):
            disc = centre + _disc(len(nodes)) * (1 if number > _FAULTY else 0.4)
            # Those that hear most outsiders face the gap, so that their edges cross no side.
            outward = nodes[np.argsort(-links.heard_from(group != number)[nodes], kind="stable")]
            points[outward] = disc[np.argsort(np.linalg.norm(disc, axis=1))]
    return points


def _disc(count: int) -> Vector:
    """Return evenly spread points: on a circle if they are few, and else as a sunflower's seeds."""
    if count <= 40:
        return circle(count)[:, ::-1] * min(1, (count - 1) / 5)
    steps = np.arange(count)
    points = np.exp(1j * np.pi * (3 - 5**0.5) * steps) * np.sqrt((steps + 0.5) / count)
    return np.column_stack([points.real, points.imag])
