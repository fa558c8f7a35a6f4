"""Graph families, their redraws, and users' own graphs."""

from dataclasses import replace
from pathlib import Path

import networkx as nx
import numpy as np
import pytest

from bridge_flower import ConfigError
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.topology.families import FAMILIES, MAX_DRAWS, Shape, draw_graph
from bridge_flower.topology.files import read_graph, write_graph
from bridge_flower.topology.graph import Topology, is_connected

SHAPE = Shape(nodes=24, edge_probability=0.5, degree=6, rewire_probability=0.2, radius=0.5)


def draw(name, seed=0, least=1, **changes):
    return draw_graph(name, replace(SHAPE, **changes), seed, least)


def degrees(graph):
    return {degree for _, degree in graph.degree}


def heard(topology):
    return {
        name: [topology.names[sender] for sender in neighbourhood.senders]
        for name, neighbourhood in zip(topology.names, topology.neighbourhoods, strict=True)
    }


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_is_connected_and_decided_by_the_seed(name):
    graph = draw(name, least=3)
    assert sorted(graph) == list(range(24))
    assert nx.is_connected(graph)
    assert min(degrees(graph)) >= 3
    assert graph.edges == draw(name, least=3).edges
    assert (graph.edges != draw(name, seed=1, least=3).edges) == FAMILIES[name].random


@pytest.mark.parametrize(
    ("name", "neighbours"),
    [
        ("complete", list(range(1, 24))),
        ("ring-lattice", [1, 2, 3, 21, 22, 23]),
        ("torus", [1, 5, 6, 18]),  # four rows of six
    ],
)
def test_fixed_families_have_the_stated_neighbours(name, neighbours):
    graph = draw(name)
    assert sorted(graph[0]) == neighbours
    assert degrees(graph) == {len(neighbours)}


@pytest.mark.parametrize("degree", [3, 12, 22, 23])
def test_a_random_regular_graph_has_its_degree_everywhere(degree):
    assert degrees(draw("random-regular", degree=degree)) == {degree}


@pytest.mark.parametrize("probability", [0.2, 0.7, 1])
def test_erdos_renyi_has_the_stated_density(probability):
    graph = draw("erdos-renyi", nodes=100, edge_probability=probability)
    assert nx.density(graph) == pytest.approx(probability, abs=0.02)


def test_a_small_world_is_a_ring_lattice_with_some_edges_moved():
    ring, world = draw("ring-lattice", nodes=200), draw("small-world", nodes=200)
    assert len(world.edges) == len(ring.edges)
    assert len(nx.difference(world, ring).edges) / len(ring.edges) == pytest.approx(0.2, abs=0.05)


def test_a_geometric_graph_joins_exactly_the_nodes_within_its_radius():
    graph = draw("geometric", radius=0.4)
    points = np.array([graph.nodes[node]["pos"] for node in range(24)])
    near = np.linalg.norm(points[:, None] - points, axis=2) <= 0.4
    np.testing.assert_array_equal(nx.to_numpy_array(graph) + np.eye(24), near)


def test_a_sparse_draw_is_redrawn_until_it_meets_the_minimum():
    assert min(degrees(draw("erdos-renyi"))) < 9
    assert min(degrees(draw("erdos-renyi", least=9))) >= 9


@pytest.mark.parametrize("seed", range(3))
def test_a_draw_in_pieces_is_redrawn_although_its_degrees_suffice(seed):
    # Most graphs of degree 2 are several rings.
    assert nx.is_connected(draw("random-regular", seed, least=2, nodes=100, degree=2))


def test_redraws_are_bounded_and_end_with_the_best(monkeypatch):
    family, drawn = FAMILIES["erdos-renyi"], []

    def record(shape, seed):
        drawn.append(family.draw(shape, seed))
        return drawn[-1]

    monkeypatch.setitem(FAMILIES, "erdos-renyi", replace(family, draw=record))
    best = draw("erdos-renyi", least=23)
    assert len(drawn) == MAX_DRAWS
    assert min(degrees(best)) == max(min(degrees(graph)) for graph in drawn)


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (nx.Graph([(10, 2), (2, 7)]), {2: [7, 10], 7: [2], 10: [2]}),
        (nx.Graph([("z", "a"), ("a", 3)]), {"z": ["a"], "a": ["z", 3], 3: ["a"]}),
        (nx.DiGraph([(0, 1), (2, 1), (1, 2)]), {0: [], 1: [0, 2], 2: [1]}),
        (nx.MultiGraph([(0, 1), (0, 1), (1, 1)]), {0: [1], 1: [0]}),
    ],
    ids=["integers sort", "other names keep their order", "directed", "loops and repeats"],
)
def test_any_networkx_graph_is_numbered(graph, expected):
    assert list(heard(Topology.of(graph)).items()) == list(expected.items())


def test_listeners_are_counted_along_outgoing_edges():
    topology = Topology.of(nx.DiGraph([(0, 1), (0, 2), (1, 2)]))
    assert [neighbourhood.listeners for neighbourhood in topology.neighbourhoods] == [2, 1, 0]
    assert topology.degrees == [0, 1, 2]


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (nx.path_graph(3), True),
        (nx.Graph([(0, 1), (2, 3)]), False),
        (nx.DiGraph([(0, 1), (1, 0), (1, 2)]), True),
        (nx.DiGraph([(0, 2), (1, 2)]), False),
    ],
)
def test_connected_means_that_some_node_reaches_all(graph, expected):
    assert is_connected(graph) == expected


@pytest.mark.parametrize(
    "edges", [[(10, -2), (-2, 7), (7, 10)], [("b", "a"), ("a", "007")], [("01", "1")]]
)
@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph])
def test_a_graph_survives_a_file(kind, edges):
    topology = Topology.of(kind(edges))
    write_graph(topology, Path("graph.graphml"))
    again = Topology.of(read_graph(Path("graph.graphml")))
    assert list(heard(again).items()) == list(heard(topology).items())


@pytest.mark.parametrize("text", [None, "", "0 1\n1 2\n", "<graphml/>"])
def test_a_file_that_is_not_graphml_is_named(text):
    if text is not None:
        Path("bad.graphml").write_text(text)
    with pytest.raises(ConfigError, match=r"Cannot read bad\.graphml as GraphML"):
        read_graph(Path("bad.graphml"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"topology": "ring-lattice", "degree": 5}, "Use an even degree"),
        ({"topology": "small-world", "degree": 50}, "degree=50 does not fit a ring of 50 nodes"),
        ({"topology": "random-regular", "nodes": 9, "degree": 5}, "make one of the two even"),
        ({"topology": "torus", "nodes": 47}, "such as nodes=49"),
        ({"topology": "complete", "nodes": 100_000}, "Use fewer nodes, or a sparser graph"),
        ({"edge_probability": 0.02}, "denser graph (raise edge-probability or nodes)"),
        (
            {"topology": "complete", "nodes": 10, "algorithm": "bridge-b", "b": 3},
            "bridge-b with b=3 needs 13 neighbours; node 0 has 9. Lower b to 2, or use a denser",
        ),
    ],
)
def test_an_unfit_family_is_refused_with_the_mend(keys, message):
    with pytest.raises(ConfigError) as error:
        make_plan(make_config(keys))
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (nx.Graph(), "must be a networkx graph with nodes"),
        (nx.disjoint_union(nx.complete_graph(6), nx.complete_graph(6)), "not connected"),
        (nx.compose(nx.complete_graph(6), nx.Graph([(0, "leaf")])), "node leaf has 1"),
        (nx.DiGraph([*nx.complete_graph(6).to_directed().edges, (6, 0)]), "node 6 has 0"),
    ],
)
def test_an_unfit_graph_of_ones_own_is_refused(graph, message):
    with pytest.raises(ConfigError, match=message):
        make_plan(make_config(), graph)
