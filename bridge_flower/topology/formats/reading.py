"""What the readers of graph files share: limits, names, and remarks that name a line.

`simple` and `labelled` turn a graph as a library reads it into one with the user's names.
"""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import networkx as nx

from bridge_flower.common import ConfigError
from bridge_flower.common.text import ABSENT, number_in, plain_text
from bridge_flower.topology.families import MAX_EDGES

MAX_NODES = 100_000
MAX_TITLE_LINES = 20
SHEET_ERROR = r"#(?:N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)"
LOOP, REPEAT = "a self-loop is left out.", "a repeated edge counts once."
ZERO, WEIGHTED = "a weight of 0 means no edge.", "weights are not used: all but 0 are edges alike."

Edge = tuple[int, Hashable, Hashable]
"""Its line or 0, and the ids of its source and its target."""

_KEY = "bridge-flower"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
# Results could not be saved under the first two. The others stand for an arrow, or for no value.
_NO_NAME = re.compile(rf"[\x00-\x1f\ufffe\uffff]|^(?:__metadata__|[-–—<=>→↔]+|{SHEET_ERROR})$")


@dataclass
class Reading:
    """One file as it is read. It stays with the graph, for later messages."""

    path: Path
    remarks: dict[str, tuple[int, int]] = field(default_factory=dict)
    """What was passed over or assumed: its first line or 0, and how often."""
    lines: dict[str, int] = field(default_factory=dict)
    """The line on which each node is first named."""
    ids: dict[Hashable, Hashable] = field(default_factory=dict)
    """Where labels have taken the place of the file's ids, the id of each node."""

    def remark(self, line: int, text: str, times: int = 1) -> None:
        first, count = self.remarks.get(text, (line, 0))
        self.remarks[text] = first, count + times

    def error(self, line: int, text: str) -> ConfigError:
        return ConfigError(f"{self.place(line)}: {text}")

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}" if line else str(self.path)

    def check_size(self, nodes: int, edges: int, directed: bool) -> None:
        """Allow as many directed edges as the largest undirected graph has in a run's folder."""
        for count, what, limit in (
            (nodes, "nodes", MAX_NODES),
            (edges, "edges", MAX_EDGES << directed),
        ):
            if count > limit:
                raise self.error(0, f"it has {count:,} {what}, and the limit is {limit:,}.")

    def names(self, texts: Iterable[str]) -> dict[str, Hashable]:
        """Return the node for each name: an integer if all of them spell one, and else the text."""
        texts, seen, twins = list(texts), dict[str, str](), ""
        for text in texts:
            line = self.lines.get(text, 0)
            if _NO_NAME.search(text):
                raise self.error(line, f"{text!r:.40} cannot name a node. Replace or remove it.")
            if (plain := plain_text(text)) in ABSENT:
                self.remark(line, f"{text!r} is taken for a node, not for a missing value.")
            if (twin := seen.setdefault(plain, text)) != text:
                twins = twins or f"{text!r:.40} and {twin!r:.40}"
                self.remark(line, f"{twins} count as two nodes. If they are one, spell them alike.")
        integers = all(map(_INTEGER.fullmatch, texts))
        return {text: int(text) if integers else text for text in texts}

    def graph(
        self, nodes: Mapping[Any, Hashable], edges: Iterable[Edge], directed: bool, mend: str = ""
    ) -> nx.Graph:
        """Return a graph without loops or repeats, given the node for each id in the file."""
        graph = nx.empty_graph(nodes.values(), nx.DiGraph if directed else nx.Graph)
        for line, source, target in edges:
            if source == target:
                self.remark(line, LOOP)
            elif graph.has_edge(nodes[source], nodes[target]):
                self.remark(line, REPEAT + mend)
            else:
                graph.add_edge(nodes[source], nodes[target])
        return graph

    def finish(self, graph: nx.Graph) -> nx.Graph:
        if not len(graph):
            raise self.error(0, "it holds no graph. Write an edge on each line, as alice,bob.")
        graph.graph[_KEY] = self
        return graph


def reading_of(graph: nx.Graph) -> Reading | None:
    return reading if isinstance(reading := graph.graph.get(_KEY), Reading) else None


def remarks_on(graph: nx.Graph) -> list[str]:
    """Return a warning for each thing that was passed over or assumed in the graph's file."""
    if not (reading := reading_of(graph)):
        return []
    return [
        f"{reading.place(line)}{f' (and {count - 1:,} more)' * (count > 1)}: {text}"
        for text, (line, count) in reading.remarks.items()
    ]


def described(graph: nx.Graph, node: Hashable) -> str:
    """Return a node's name, with its line if the graph came from a table."""
    line = (reading := reading_of(graph)) and reading.lines.get(str(node))
    return f"{node} (line {line})" if line else str(node)


@lru_cache(maxsize=4096)
def weight_in(cell: str) -> float | None:
    """Return a cell's number, with true and false as 1 and 0, or None if it holds none."""
    if (word := cell.lower()) in ("true", "false", "yes", "no"):
        return float(word in ("true", "yes"))
    try:
        return number_in(cell)
    except ValueError:
        return None


def simple(graph: nx.Graph, name_keys: Sequence[str], reading: Reading) -> nx.Graph:
    """Return a graph without loops or repeats, named by the first key that tells nodes apart."""
    texts = _texts(graph, name_keys, reading) or {node: str(node) for node in graph}
    return _copy(graph, _nodes(graph, texts, reading), reading)


def labelled(graph: nx.Graph, label_keys: Sequence[str], reading: Reading) -> nx.Graph:
    """As `simple`, where the ids are names too, to which `by_ids` goes back.

    The nodes are numbered as their ids would be, so the choice changes no result.
    """
    ids = _nodes(graph, {node: str(node) for node in graph}, reading)
    if all(isinstance(id, int) for id in ids.values()):
        ids = dict(sorted(ids.items(), key=lambda pair: pair[1]))
    texts = _texts(graph, label_keys, reading)
    if not texts or all(texts[node] == str(id) for node, id in ids.items()):
        return _copy(graph, ids, reading)
    with suppress(ConfigError):
        labels = _nodes(graph, {node: texts[node] for node in ids}, reading)
        if (order := list(labels.values())) != sorted(order):  # integers would be numbered anew
            labels = {node: texts[node] for node in ids}
        reading.ids = {labels[node]: id for node, id in ids.items()}
        return _copy(graph, labels, reading)
    reading.remark(0, "some label cannot name a node, so none is used.")
    return _copy(graph, ids, reading)


def ids_of(graph: nx.Graph) -> set[str]:
    """Return the ids in a graph's file, if its labels have taken their place."""
    return set(map(str, reading.ids.values())) if (reading := reading_of(graph)) else set()


def by_ids(graph: nx.Graph, because: str) -> nx.Graph:
    """Return a graph that has `ids_of`, with those as its names."""
    reading = reading_of(graph)
    assert reading
    ids, reading.ids = reading.ids, {}
    reading.remark(0, f"the nodes go by their ids and not their labels, because {because}.")
    return nx.relabel_nodes(graph, ids)


def _texts(graph: nx.Graph, keys: Sequence[str], reading: Reading) -> dict[Hashable, str]:
    for key in keys:
        named = {node: "" if name is None else str(name) for node, name in graph.nodes(key)}
        if len(set(named.values()) - {""}) == len(graph):
            return named
        if any(named.values()):
            reading.remark(0, f"some node's {key} is missing or repeated, so none is used.")
    return {}


def _nodes(graph: nx.Graph, texts: Mapping[Hashable, str], reading: Reading) -> dict[Hashable, Any]:
    reading.check_size(len(graph), graph.number_of_edges(), graph.is_directed())
    names = {} if graph.graph.get("text_names") else reading.names(texts.values())
    return {node: names.get(text, text) for node, text in texts.items()}


def _copy(graph: nx.Graph, nodes: Mapping[Hashable, Hashable], reading: Reading) -> nx.Graph:
    if zeros := sum(weight in (0, "0") for _, _, weight in graph.edges(data="weight")):
        reading.remark(0, "an edge of weight 0 is kept. Remove it if it means no edge.", zeros)
    return reading.graph(nodes, ((0, u, v) for u, v in graph.edges()), graph.is_directed())
