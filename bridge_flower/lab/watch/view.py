"""All that the live page shows. Its script draws this, and decides nothing."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import networkx as nx

Tone = Literal["good", "warning", "bad", "absent", "plain"]
_MOST_SPRUNG = 400


class Fact(NamedTuple):
    label: str
    value: str
    tone: Tone = "plain"


class Note(NamedTuple):
    text: str
    tone: Tone


class Node(NamedTuple):
    label: str
    tone: Tone
    tip: str
    x: float
    y: float


class Edge(NamedTuple):
    """`one` and `other` are places in the list of nodes."""

    one: int
    other: int
    tone: Tone
    tip: str = ""


class Curve(NamedTuple):
    label: str
    tone: Tone
    values: list[float | None]
    node: int | None = None
    """None for a curve that sums the nodes up."""


@dataclass(frozen=True)
class Chart:
    title: str
    axis: Literal["time", "round"]
    x: list[float]
    curves: list[Curve]
    low: float
    high: float
    percent: bool


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    words: int = 0
    """How many of the first columns hold words, and not numbers."""


@dataclass(frozen=True)
class View:
    title: str
    facts: list[Fact] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    node_legend: list[Note] = field(default_factory=list)
    edge_legend: list[Note] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    table_title: str = ""
    table: Table = Table([], [])
    row_per_node: bool = False


def places(nodes: int, edges: Iterable[tuple[int, int]]) -> list[tuple[float, float]]:
    """Place the nodes in the square from -1 to 1: by springs, if the graph has a shape to show."""
    graph = nx.empty_graph(nodes)
    graph.add_edges_from(edges)
    sprung = 1 < nodes <= _MOST_SPRUNG and nx.density(graph) <= 0.3 and nx.is_connected(graph)
    layout = nx.kamada_kawai_layout(graph) if sprung else nx.circular_layout(graph)
    return [(round(float(y), 3), round(-float(x), 3)) for x, y in map(layout.__getitem__, graph)]
