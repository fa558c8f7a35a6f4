"""What a picture of a graph holds, and where its nodes lie.

`figure.py` and the live page's script each draw it. It needs no SciPy, which a device lacks.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import networkx as nx
import numpy as np
from numpy.typing import ArrayLike

from bridge_flower.common import Indices, Vector

Tone = Literal["good", "warning", "bad", "absent", "plain"]
"""Each has a colour, and a shape for those who cannot tell the colours apart."""

_ALL_NAMED, _FEW = 60, 30

_MOST_SPRUNG, _DENSE = 400, 0.3
_SPRUNG_PAIRS = 10**6
"""In all the steps together. From a good start, few steps are needed."""


class Node(NamedTuple):
    label: str
    tone: Tone
    tip: str
    x: float
    y: float
    ringed: bool = False


class Edge(NamedTuple):
    """`one` and `other` are places in the list of nodes."""

    one: int
    other: int
    tone: Tone
    tip: str = ""


@dataclass
class Drawing:
    nodes: list[Node] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    node_legend: dict[Tone, str] = field(default_factory=dict)
    edge_legend: dict[Tone, str] = field(default_factory=dict)
    ring_legend: str = ""
    directed: bool = False
    named: list[int] = field(init=False)
    """The nodes whose names are shown, the rarest kind first. In a large graph, only the rare."""

    def __post_init__(self) -> None:
        kinds = [(node.tone, node.ringed) for node in self.nodes]
        counts, most = Counter(kinds), _ALL_NAMED if len(kinds) <= _ALL_NAMED else _FEW
        named = (node for node, kind in enumerate(kinds) if counts[kind] <= most)
        self.named = sorted(named, key=lambda node: counts[kinds[node]])


def places(nodes: int, edges: ArrayLike) -> list[list[float]]:
    """Return each node's x and y, from -1 to 1. `edges` are pairs of the nodes' numbers."""
    points: list[list[float]] = _points(nodes, np.reshape(edges, (-1, 2))).round(3).tolist()
    return points


def circle(count: int) -> Vector:
    """Return points that go clockwise from the top."""
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    return np.column_stack([np.sin(angles), np.cos(angles)])


def _points(nodes: int, edges: Indices) -> Vector:
    if not len(edges):
        return circle(nodes)
    degrees = np.bincount(edges.ravel(), minlength=nodes)
    if 2 < len(edges) == degrees.max() == nodes - 1:  # a star
        return np.insert(circle(nodes - 1), degrees.argmax(), 0, axis=0)
    # A dense graph has no shape to show, and springs would only pile its nodes up.
    if degrees.mean() > _DENSE * (nodes - 1):
        return circle(nodes)
    if nodes > _MOST_SPRUNG:  # springs would take too long
        return _averaged(edges, degrees)
    graph = nx.empty_graph(nodes)
    graph.add_edges_from(edges.tolist())
    if not nx.is_connected(graph):
        return circle(nodes)
    # Springs would tangle from a random start, and cannot part nodes that start at one point.
    start = _averaged(edges, degrees) + np.random.default_rng(0).normal(0, 0.01, (nodes, 2))
    steps = min(50, _SPRUNG_PAIRS // nodes**2)
    sprung = nx.spring_layout(graph, pos=dict(enumerate(start / 2)), iterations=steps)
    return np.array([*sprung.values()])


def _averaged(edges: Indices, degrees: Indices) -> Vector:
    """Draw neighbours together, by moving each node towards their mean again and again."""
    senders, receivers = np.concatenate([edges, edges[:, ::-1]]).T.copy()
    points = np.random.default_rng(0).standard_normal((len(degrees), 2))
    for _ in range(min(500, 3 * 10**7 // (len(senders) + len(degrees)))):
        sums = [np.bincount(receivers, axis.take(senders), len(degrees)) for axis in points.T]
        points += (sums / np.maximum(degrees, 1)).T
        points = np.linalg.qr(points - points.mean(axis=0))[0]
    return np.asarray(points / abs(points).max())
