"""Where a graph's nodes are placed, and which of them are named."""

import networkx as nx
import numpy as np
import pytest

from bridge_flower.lab.drawing.graph import Drawing, Node, places


def placed(graph):
    graph = nx.convert_node_labels_to_integers(graph)
    points = np.array(places(len(graph), list(graph.edges)))
    assert points.shape == (len(graph), 2)
    assert abs(points).max() <= 1
    return np.linalg.norm(points[:, None] - points, axis=2), nx.to_numpy_array(graph) > 0


@pytest.mark.parametrize(
    "graph",
    [
        nx.empty_graph(1),
        nx.path_graph(2),
        nx.complete_graph(9),
        nx.balanced_tree(3, 2),  # its leaves have the same neighbours
        nx.disjoint_union(nx.cycle_graph(9), nx.empty_graph(3)),
    ],
    ids=len,
)
def test_no_node_hides_another(graph):
    distances, _ = placed(graph)
    assert (distances + np.eye(len(graph))).min() > 0.1


@pytest.mark.parametrize(
    "graph", [nx.cycle_graph(40), nx.grid_graph([8, 8]), nx.grid_graph([25, 25])], ids=len
)
def test_the_neighbours_in_a_sparse_graph_lie_close(graph):
    distances, linked = placed(graph)
    assert distances[linked].mean() < distances.mean() / 3


def test_a_server_lies_in_the_middle():
    assert places(5, [(client, 4) for client in range(4)])[4] == [0, 0]


def test_a_large_graph_names_only_its_rare_nodes():
    def named(count):
        tones = ["good"] * (count - 3) + ["warning"] * 2
        nodes = [Node("", tone, "", 0, 0) for tone in tones]
        return Drawing([*nodes, Node("", "good", "", 0, 0, ringed=True)]).named

    assert (named(5), named(100)) == ([4, 0, 1, 2, 3], [99, 97, 98])
