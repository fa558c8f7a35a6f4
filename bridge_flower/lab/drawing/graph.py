"""What a picture of a graph holds. `figure.py` and the live page's script each draw it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Tone = Literal["good", "warning", "bad", "absent", "plain"]
"""Each has a colour, and a shape for those who cannot tell the colours apart."""

_ALL_NAMED, _FEW = 60, 30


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
