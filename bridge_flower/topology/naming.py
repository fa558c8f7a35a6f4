"""From a graph as a library reads it to a simple one, whose nodes have the user's names."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import networkx as nx

from bridge_flower.common import ConfigError
from bridge_flower.topology.reading import Reading, reading_of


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
