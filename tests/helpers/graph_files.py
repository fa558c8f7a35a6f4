"""One small graph, which each file format must give back."""

from pathlib import Path

import networkx as nx

from bridge_flower.topology.files import read_graph

# No renaming of the nodes maps this to itself, and no edge has its reverse.
EDGES = [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (3, 1), (2, 4), (0, 3)]
NAMES = ["alice", "São Paulo", "carol", "東京", "007", "frank"]
NUMBERS = list(range(6))


def read(text, name="g.csv", directed=False):
    Path(name).write_bytes(text.encode())
    return read_graph(Path(name), directed)


def expected(names, directed=False):
    return (nx.DiGraph if directed else nx.Graph)((names[u], names[v]) for u, v in EDGES)


def assert_same(graph, other):
    assert graph.is_directed() == other.is_directed()
    assert {node: set(graph[node]) for node in graph} == {node: set(other[node]) for node in other}
