"""A user's own graph: as people and programs save it, and by name through to the results."""

import io
import json
import unicodedata
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from graph_files import EDGES, NAMES, NUMBERS, assert_same, expected, read
from safetensors.numpy import load_file

from bridge_flower import ConfigError, simulate
from bridge_flower.devices.fleet.federation_file import read_federation
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.config.reading import parse_assignments, read_keys
from bridge_flower.runtime.planning.make import plan_without_data
from bridge_flower.topology import files
from bridge_flower.topology.files import read_graph
from bridge_flower.topology.formats import reading
from bridge_flower.topology.formats.reading import remarks_on


def listed(form, names=NAMES):
    return "".join(f"{form.format(names[u], names[v], n)}\n" for n, (u, v) in enumerate(EDGES))


def matrix(directed=False, form="{row}", names=NAMES, separator=","):
    rows = nx.to_numpy_array(expected(NUMBERS, directed), NUMBERS, int).tolist()
    return "".join(
        form.format(name=name, row=separator.join(map(str, row))) + "\n"
        for name, row in zip(names, rows, strict=True)
    )


def saved_by_numpy(values):
    np.savetxt(text := io.StringIO(), values)
    return text.getvalue()


EDGE_LISTS = {
    "bare": (listed("{},{}"), NAMES),
    "header": ("source,target\n" + listed("{},{}"), NAMES),
    "header of other words": ("host_a,host_b\n" + listed("{},{}"), NAMES),
    "header in another language": ("von;nach\n" + listed("{};{}", NUMBERS), NUMBERS),
    "target first": ("To\tFrom\n" + listed("{1}\t{0}"), NAMES),
    "title and notes": ("Our sites\n\nnote,from,to\n" + listed("ok,{},{}"), NAMES),
    "spreadsheet": ("\ufeffsep=;\r\nSource;Target;Weight\r\n" + listed("{};{};0,5\r"), NAMES),
    "pandas with its index": (",source,target\n" + listed("{2},{0},{1}"), NAMES),
    "pandas without column names": ("0,1\n" + listed("{},{}"), NAMES),
    "pandas with floats": ("source,target\n" + listed("{}.0,{}", NUMBERS), NUMBERS),
    "numpy": (saved_by_numpy(EDGES), NUMBERS),
    "networkx": (listed("{} {} {{'weight': 2, 'colour': 'red'}}", NUMBERS), NUMBERS),
    "snap": ("# Nodes: 6 Edges: 8\n# FromNodeId\tToNodeId\n" + listed("{}\t{}", NUMBERS), NUMBERS),
    "quotes and spaces": (listed('  "{}"   "{}"  # a note'), NAMES),
    "gephi": ("Source,Target,Type,Id,Label,Weight\n" + listed("{},{},Directed,{},,1"), NAMES),
    "two files joined": (
        "source,target\n" + listed("{},{}").replace("carol,東京", "source,target\ncarol,東京"),
        NAMES,
    ),
    "one name typed in two ways": (
        listed("{},{}").replace("São Paulo", unicodedata.normalize("NFD", "São\xa0Paulo"), 1),
        NAMES,
    ),
}


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("form", EDGE_LISTS)
def test_an_edge_list_is_read(form, directed):
    text, names = EDGE_LISTS[form]
    assert_same(read(text, directed=directed), expected(names, directed))


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize(
    ("header", "form", "names"),
    [
        ("", "{row}", NUMBERS),
        ("0,1,2,3,4,5\n", "{row}", NUMBERS),
        (",0,1,2,3,4,5\n", "{name},{row}", NUMBERS),
        ('"","V1","V2","V3","V4","V5","V6"\n', '"{name}",{row}', [1, 2, 3, 4, 5, 6]),
        ("{}\n", "{row}", NAMES),
        ("", "{name},{row}", NAMES),
        ("{}\n", "{name},{row}", NAMES),
        ("Our sites\n,{}\n", "{name},{row}", NAMES),
        ("{},site\n", "{row},{name}", NAMES),
        ("{},\n", "{row},{name}", NAMES),
        ("site,{},note\n", "{name},{row},checked", NAMES),
    ],
)
def test_a_matrix_is_read_from_row_to_column(header, form, names, directed):
    text = header.format(",".join(NAMES)) + matrix(directed, form, names)
    assert_same(read(text), expected(names, directed))


def test_columns_are_matched_to_rows_by_name():
    graph = read(",c,a,b\na,0,0,1\nb,1,0,0\nc,0,1,0\n")
    assert_same(graph, nx.DiGraph(["ab", "bc", "ca"]))


def test_one_triangle_of_a_matrix_is_undirected_unless_told():
    text = ",a,b,c\na,,1,1\nb,,,0\nc,,,\n"
    assert_same(read(text), nx.Graph(["ab", "ac"]))
    assert_same(read(text, directed=True), nx.DiGraph(["ab", "ac"]))


@pytest.mark.parametrize("directed", [False, True])
def test_what_numpy_and_networkx_save_is_read(directed):
    values = nx.to_numpy_array(expected(NUMBERS, directed), NUMBERS)
    np.save("g.npy", values)
    np.savetxt("g.txt", values)
    nx.write_graphml(expected(NAMES, directed), "g.graphml")
    nx.write_gml(expected(NAMES, directed), "g.gml")
    for name, names in {"npy": NUMBERS, "txt": NUMBERS, "graphml": NAMES, "gml": NAMES}.items():
        assert_same(read_graph(Path(f"g.{name}")), expected(names, directed))


def test_graphml_with_made_up_ids_goes_by_its_names():
    graph = expected([f"n{number}" for number in NUMBERS])
    nx.set_node_attributes(graph, {f"n{n}": name for n, name in enumerate(NAMES)}, "name")
    nx.write_graphml(graph, "g.graphml")
    assert_same(read_graph(Path("g.graphml")), expected(NAMES))


def test_gml_may_repeat_an_edge_and_lack_labels():
    edges = "".join(f"edge [ source {u} target {v} ] " for u, v in ["12", "21", "22"])
    graph = read(f"graph [ node [ id 1 ] node [ id 2 ] {edges} ]", "g.gml")
    assert_same(graph, nx.Graph([(1, 2)]))
    assert sorted(remarks_on(graph)) == [
        "g.gml: a repeated edge counts once.",
        "g.gml: a self-loop is left out.",
    ]


@pytest.mark.parametrize(
    ("text", "edges", "remark"),
    [
        ("a,b\n\n# note\nb,b\nb,c\n", ["ab", "bc"], "line 4: a self-loop is left out"),
        ("a,b\nb,c\nb,a\nb,c\n", ["ab", "bc"], "line 3 (and 1 more): a repeated edge counts once"),
        ("from,to,weight\na,b,1\nb,c,1\na,c,0\n", ["ab", "bc"], "line 4: a weight of 0 means no"),
        ("from,to,weight\na,b,\nb,c,1\n", ["ab", "bc"], "line 2: an edge with an empty weight"),
        ("a,b,1\nb,c,2.5\n", ["ab", "bc"], "line 2: column 3 is taken for weights"),
        ("a,b\nb,c\nc,A\n", ["ab", "bc", "cA"], "line 3: 'A' and 'a' count as two nodes"),
        ("a,b\nb,NaN\n", ["ab", ("b", "NaN")], "line 2: 'NaN' is taken for a node"),
        ("Source,Target,Type\na,b,Directed\n", ["ab"], "line 2: edges go both ways, unless"),
        (",a,b,c\na,0,1,0\nb,1,1,1\nc,0,1,0\n", ["ab", "bc"], "line 3: a self-loop is left out"),
        (",a,b,c\na,0,1,\nb,1,0,1\nc,0,1,0\n", ["ab", "bc"], "line 2: an empty cell means no edge"),
    ],
)
def test_what_is_passed_over_or_assumed_is_named_with_its_line(text, edges, remark):
    graph = read(text)
    assert_same(graph, nx.Graph(edges))
    (only,) = remarks_on(graph)
    assert only.startswith(f"g.csv, {remark}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it holds no graph"),
        ("source,target\n", "it holds no graph"),
        ("source,target\na,b\nb,\n", "line 3: 'b' lacks a node"),
        ("source,target\na,b\n,a\n", "line 3: ',a' lacks a node"),
        ("source,target\na,b\nb,-\n", "line 3: '-' cannot name a node"),
        ("source,target\na,b\n#N/A,a\n", "line 3: '#N/A' cannot name a node"),
        ("1 -> 2\n2 -> 3\n3 -> 1\n3 -> 4\n", "line 1: '->' cannot name a node"),
        ("a,b\nb,#c\n#c,a\n", "line 2: '#c' is a node, and starts a comment"),
        ("a b\nb New York\n", "line 2: 'York' is no weight"),
        ("source,target\na,b\nb,c,d\n", "line 3: 'b,c,d' has 3 cells"),
        ("quelle,ziel\nanna,bert\nbert,carl\n", "line 1: 'quelle,ziel' may be a header"),
        ('a,b\n"b,c\nc,a\n', "line 2: a quote is never closed"),
        ("0 1 2\n1 0 5\n2 7 0\n", "may be a matrix, or edges with weights"),
        (matrix().rsplit("\n", 2)[0], "5 rows of 6 cells are no square matrix"),
        (matrix().replace("0", "n/a", 1), "line 1: 'n/a' is no number"),
        (matrix().replace("1", "-1", 1), "line 1: the cell from 0 to 1 is -1.0"),
        (",a,b,c,d\na,0,1,1,1\nb,1,0,1,1\nc,1,1,0,1\n", "line 1: no row is named 'd'"),
        ("site,1,2,3\n1,0,1,1\n2,1,0,1\n", "line 1: no row is named '3'"),
        (",a,b,c,d\na,0,1,1,1\nb,1,0,1,1\nx,1,1,0,1\nd,1,1,1,0\n", "line 4: no column is named"),
    ],
)
def test_what_cannot_be_read_for_sure_is_refused_in_one_line(text, message):
    with pytest.raises(ConfigError, match=r"^g\.csv[^\n]*$") as error:
        read(text)
    assert message in str(error.value)


@pytest.mark.parametrize("name", ["g.gml", "g.graphml", "g.npy", "g.xlsx", "g.adjlist"])
def test_a_file_that_is_not_what_its_name_says_is_refused(name):
    with pytest.raises(ConfigError, match=f"Cannot read {name}"):
        read("0 1\n1 2\n", name)


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (files, "MAX_TEXT_BYTES", "over the limit of 5 bytes"),
        (files, "MAX_EDGES", "8 lines, and the limit is 5"),
        (reading, "MAX_NODES", "6 nodes, and the limit is 5"),
    ],
)
def test_too_large_a_graph_is_refused(monkeypatch, module, limit, message):
    monkeypatch.setattr(module, limit, 5)
    with pytest.raises(ConfigError, match=message):
        read(listed("{},{}"))


def test_a_graph_in_pieces_is_refused_with_a_line_of_each():
    Path("g.csv").write_text("source,target\na,b\nb,c\nx,y\n")
    with pytest.raises(ConfigError, match=r"reach both x \(line 4\) and a \(line 2\)"):
        plan_without_data(make_config({"topology": "g.csv", "b": 0}))


def test_directed_is_refused_or_named_where_it_cannot_apply():
    nx.write_gml(nx.complete_graph(6), "g.gml")
    with pytest.raises(ConfigError, match="this graph is undirected"):
        plan_without_data(make_config({"topology": "g.gml", "directed": True}))
    plan = plan_without_data(make_config({"directed": True}))
    assert plan.warnings == ["directed has no effect with this topology."]


SITES = ["Zürich", "Paris, TX", "<script>", "=1+1", "$x^$", "3", "007"]


def write_sites():
    edges = nx.complete_graph(SITES).edges
    Path("sites.csv").write_text("".join(f'"{u}","{v}"\n' for u, v in [*edges, ("3", "3")]))


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("Zürich", ["Zürich"]),
        (unicodedata.normalize("NFD", "Zürich"), ["Zürich"]),
        ("=1+1, Paris, TX", ["=1+1", "Paris, TX"]),
        ("[3]", ["3"]),
        ("3,007", ["3", "007"]),
    ],
)
def test_byzantine_names_nodes(typed, names):
    write_sites()
    plan = plan_without_data(
        make_config(parse_assignments(["topology=sites.csv", f"byzantine={typed}"]))
    )
    assert {plan.topology.names[node] for node in plan.adversary.faulty} == set(names)


def test_results_keep_the_names_and_repeat_without_the_file():
    write_sites()
    keys = {"b": 1, "byzantine": ["Paris, TX"], "detect": "rank", "rounds": 10}
    with pytest.warns(UserWarning, match="line 22: a self-loop is left out"):
        result = simulate(topology="sites.csv", **keys)
    summary = json.loads((result.out / "summary.json").read_text())
    assert summary["byzantine"] == ["Paris, TX"]
    assert summary["suspects"][0]["node"] == "Paris, TX"
    assert {suspect["node"] for suspect in summary["suspects"]} == set(SITES)
    assert set(load_file(result.out / "models.safetensors")) == set(SITES) - {"Paris, TX"}
    assert_same(nx.read_graphml(result.out / "graph.graphml"), nx.complete_graph(SITES))

    Path("sites.csv").unlink()
    again = simulate(**read_keys(result.out / "config.toml"))
    np.testing.assert_equal(again.models, result.models)


def test_a_directed_run_repeats_even_if_every_edge_has_its_reverse():
    Path("g.csv").write_text("a,b\nb,a\n")
    result = simulate(topology="g.csv", directed=True, b=0, byzantine=0, rounds=1)
    assert plan_without_data(
        make_config(read_keys(result.out / "config.toml"))
    ).topology.degrees == [
        1,
        1,
    ]


def test_a_federation_takes_a_directed_edge_list_from_beside_its_file():
    Path("f").mkdir()
    Path("f/ring.txt").write_text("a b\nb c\nc a\n")
    addresses = "".join(f'{name} = "127.0.0.1:{9000 + n}"\n' for n, name in enumerate("abc"))
    keys = 'topology = "ring.txt"\ndirected = true\nb = 0\n'
    Path("f/federation.toml").write_text(f"{keys}[addresses]\n{addresses}")
    graph = read_federation(Path("f/federation.toml")).plan.topology.graph()
    assert_same(graph, nx.DiGraph(["ab", "bc", "ca"]))
