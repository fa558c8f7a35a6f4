"""Matrix Market, Pajek, node-link JSON and DOT, and the labels of nodes."""

import json
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import scipy.io
from graph_files import NAMES, NUMBERS, assert_same, expected, read

from bridge_flower import ConfigError, simulate
from bridge_flower.devices.fleet.federation_file import read_federation
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan, plan_without_data
from bridge_flower.topology.files import read_graph
from bridge_flower.topology.formats.reading import remarks_on

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

FROM_ONE = [1, 2, 3, 4, 5, 6]
MARKET = "%%MatrixMarket matrix coordinate "
PAIR = '"nodes": [{"id": "a"}, {"id": "b"}], "links": [{"source": "a", "target": "b"}]'


@pytest.mark.parametrize("directed", [False, True])
def test_what_the_libraries_save_is_read(directed):
    graph, sparse = expected(NAMES, directed), nx.to_scipy_sparse_array(expected(NUMBERS, directed))
    scipy.io.mmwrite("sparse.mtx", sparse)
    scipy.io.mmwrite("dense.mtx", sparse.toarray())
    scipy.io.mmwrite("pattern.mtx", sparse, field="pattern")
    nx.write_pajek(graph, "g.net")
    nx.nx_pydot.write_dot(graph, "g.dot")
    for key in ("links", "edges"):
        Path(f"{key}.json").write_text(json.dumps(nx.node_link_data(graph, edges=key)))
    paths = list(Path().iterdir())
    assert len(paths) == 7
    for path in paths:
        names = FROM_ONE if path.suffix == ".mtx" else NAMES
        assert_same(read_graph(path), expected(names, directed))


@pytest.mark.parametrize(
    ("name", "text", "graph"),
    [
        (
            "g.mtx",
            MARKET + "pattern symmetric\r\n% a\r\n3 3 2\r\n2 1\r\n3 2",
            nx.Graph([(1, 2), (2, 3)]),
        ),
        (
            "g.mtx",
            MARKET + "integer general\n3 3 3\n1 2 0.5\n2 3 -1\n1 3 0\n",
            nx.Graph([(1, 2), (2, 3)]),
        ),
        # Pajek itself writes an empty section of arcs, and igraph lists no vertices.
        (
            "g.net",
            "*Vertices 3\n*Arcs\n*Edges\n1 2\n\n2 3 1 c Red\n1 3 0",
            nx.Graph([(1, 2), (2, 3)]),
        ),
        (
            "g.net",
            '*vertices 3\n1 a\n2 "b" .1 .2\n3 c\n*arcs\n1 2\n*edges\n2 3',
            nx.DiGraph(["ab", "bc", "cb"]),
        ),
        ("g.net", "% note\n*Vertices 3\n*Edgeslist\n1 2 3\n", nx.Graph([(1, 2), (1, 3)])),
        (
            "g.net",
            '*Vertices 2\n1 O\'Brien\n2 "a  b"\n*Matrix\n0 1\n0 0',
            nx.DiGraph([("O'Brien", "a  b")]),
        ),
        ("g.net", "*Vertices 2\n1 twin\n2 twin\n*Matrix\n0 1\n1 0", nx.Graph([(1, 2)])),
        ("g.json", f"{{{PAIR}}}", nx.Graph(["ab"])),
        (
            "g.json",
            '{"nodes": [{"name": "a"}, {"name": "b"}], "links": [{"source": 1, "target": "0"}]}',
            nx.Graph(["ab"]),
        ),
        (
            "g.gv",
            'graph { node [shape=box]; a -- "b" -- c:n; "b":p:s -- "d:e" }',
            nx.Graph(["ab", "bc", ("b", "d:e")]),
        ),
        (
            "g.dot",
            "digraph { subgraph cluster_x { a -> b } b -> {c d} {c -> d} -> e }",
            nx.DiGraph(["ab", "bc", "bd", "cd", "ce", "de"]),
        ),
        ("g.dot", 'graph { 1 [label="a"]; 2 [label=b]; 1 -- 2 // 1 -> 3\n}', nx.Graph(["ab"])),
    ],
)
def test_what_other_programs_and_people_write_is_read(name, text, graph):
    assert_same(read(text, name), graph)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.mtx", "1 2\n2 3\n", "no Matrix Market file"),
        ("g.mtx", MARKET + "real general\n2 2 1\n1 2 0,5\n", "line 3: '1 2 0,5' is not"),
        ("g.mtx", MARKET + "pattern general\n2 3 1\n1 2\n", "2 rows and 3 columns"),
        ("g.mtx", MARKET + "pattern general\n2 2 2\n1 2\n", "no Matrix Market file"),
        ("g.mtx", MARKET + "pattern general\n2 2 1\n0 1\n", "no Matrix Market file"),
        ("g.mtx", MARKET + "pattern general\n9 9 9999999999\n", "9,999,999,999 edges"),
        ("g.net", "1 2\n2 3\n", "line 1: a Pajek file starts with"),
        ("g.net", "*Vertices 9999999999\n", "9,999,999,999 nodes"),
        ("g.net", "*Vertices 2\n*Edges\n1 3\n", "line 3: an edge needs two nodes from 1 to 2"),
        ("g.net", "*Vertices 2\n*Edges\n1\n", "line 3: an edge needs two nodes"),
        ("g.net", '*Vertices 2\n1 "a\n', "line 2: a quote is never closed"),
        ("g.net", "*Vertices 2\n*Matrix\n0 1\n", "line 2: the matrix must have 2 rows"),
        ("g.json", "[1, 2]", "not a node-link graph"),
        ("g.json", "[" * 3000, "nested over 32 deep"),
        ("g.json", f'{{"directed": "false", {PAIR}}}', "must be true or false"),
        ("g.json", f"{{{PAIR}}}".replace('"b"', '"a"'), "two nodes have the same id"),
        ("g.json", f"{{{PAIR}}}".replace('"b"', '"c"', 1), "names 'b', which is no node's id"),
        ("g.dot", "graph { a -> b }", "write a -- b in a graph"),
        ("g.dot", "graph {\na -- b\n}\nb -- c", "line 4: this is not valid DOT"),
        ("g.dot", "graph { a -- b } graph { c -- d }", "several graphs"),
        ("g.dot", "graph " + "{" * 40 + "a" + "}" * 40, "nested over 5 deep"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_doubtful_file_is_refused_in_one_line(name, text, message):
    with pytest.raises(ConfigError, match=rf"^{name}[^\n]*$") as error:
        read(text, name)
    assert message in str(error.value)


IDS, LABELS = ["30", "4", "12", "7", "9", "1"], ["f", "e", "d", "c", "b", "a"]
KEYS = {"b": 0, "byzantine": 0, "rounds": 2}


def write_labelled(labels=LABELS):
    """Write a graph as Gephi does. Without the labels, it is what earlier releases saw of it."""
    nx.write_graphml(graph := expected(IDS), "plain.graphml")
    nx.set_node_attributes(graph, dict(zip(IDS, labels, strict=True)), "label")
    nx.write_graphml(graph, "g.graphml")


def planned(file, **keys):
    return plan_without_data(make_config(KEYS | {"topology": file} | keys))


@pytest.mark.parametrize("labels", [LABELS, list("123456")])
def test_unique_labels_name_the_nodes_and_change_no_result(labels):
    write_labelled(labels)
    assert_same(read_graph(Path("g.graphml")), expected(labels))
    assert planned("g.graphml").identity == planned("plain.graphml").identity
    named, plain = (simulate(topology=f"{file}.graphml", **KEYS) for file in ("g", "plain"))
    for id, label in zip(IDS, labels, strict=True):
        np.testing.assert_array_equal(named.models[label], plain.models[int(id)])


@pytest.mark.parametrize("labels", ["aabcde", ["", *"abcde"], ["two\nlines", *"abcde"]])
def test_labels_that_cannot_all_be_names_are_passed_over(labels):
    write_labelled(labels)
    assert_same(graph := read_graph(Path("g.graphml")), expected([*map(int, IDS)]))
    assert "so none is used" in remarks_on(graph)[0]


def test_a_config_may_name_byzantine_nodes_by_label_or_by_id():
    write_labelled()
    by_label, by_id = (planned("g.graphml", byzantine=names) for names in ("f,d", "30,12"))
    before = planned("plain.graphml", byzantine="30,12")
    assert by_label.adversary.faulty == by_id.adversary.faulty == before.adversary.faulty
    assert by_id.topology.names == before.topology.names
    assert (
        planned("g.graphml", certs="watcher", overlay="direct").topology.names
        == by_id.topology.names
    )


@pytest.mark.parametrize(("files", "first"), [(IDS, 1), (LABELS, "a"), ("uvwxyz", 1)])
def test_the_nodes_files_may_go_by_label_or_by_id(files, first):
    write_labelled()
    Path("data").mkdir()
    for name in files:
        np.savez(f"data/{name}.npz", x=np.arange(20.0), y=np.arange(20) % 2)
    plan = make_plan(make_config(KEYS | {"topology": "g.graphml", "dataset": "data"}))
    assert plan.topology.names[0] == first


def test_a_federation_that_goes_by_ids_keeps_its_run():
    def federation(file, names):
        addresses = "".join(f'{name} = "127.0.0.1:{9000 + n}"\n' for n, name in enumerate(names))
        Path("f.toml").write_text(f'topology = "{file}"\nb = 0\n[addresses]\n{addresses}')
        return read_federation(Path("f.toml"))

    write_labelled()
    assert federation("g.graphml", IDS).run == federation("plain.graphml", IDS).run
    assert set(federation("g.graphml", LABELS).plan.topology.names) == set(LABELS)
