"""Graphs on disk."""

import re
import unicodedata
from pathlib import Path
from xml.etree.ElementTree import ParseError

import networkx as nx
import numpy as np

from bridge_flower.common import ConfigError
from bridge_flower.tables import check_size, read_text, split_table
from bridge_flower.topology.edge_list import header_in, read_edge_list
from bridge_flower.topology.families import MAX_EDGES
from bridge_flower.topology.graph import Topology
from bridge_flower.topology.matrix import check_side, matrix_graph, matrix_lines, read_matrix
from bridge_flower.topology.reading import SHEET_ERROR, Reading

SUFFIX = ".graphml"
"""Of the graph in a run's folder."""
MAX_TEXT_BYTES = 100_000_000
MAX_GRAPHML_BYTES = 1_000_000_000
"""Enough for the largest graph, as a run writes it."""

# Some of these would pass for an edge list, and mean something else.
_FOREIGN = ".adjlist .dot .gexf .gv .gz .json .mtx .net .npz .ods .toml .xls .xlsx .yaml .zip"
_COMMENT = re.compile(rf'(?m)^[ \t]*(?!{SHEET_ERROR})(?:#|%|//).*|[ \t]#[ \t][^"\n,;\t]*$')
# networkx ends each line with a dict, whose commas would pass for separators.
_ATTRIBUTES = re.compile(r"(?m)^([^{\n]*)[ \t,;]\{(?:['\"].*)?\}[ \t]*$")
_UNREADABLE = (OSError, ParseError, nx.NetworkXError, LookupError, ValueError, TypeError)


def read_graph(path: Path, directed: bool = False) -> nx.Graph:
    """Read a graph. If all its names spell integers, they become such.

    `directed` is for edge lists and matrices: the other formats say it themselves.
    """
    reading, suffix = Reading(path), path.suffix.lower()
    if suffix in _FOREIGN.split():
        raise ConfigError(
            f"Cannot read {path}. Save the graph as CSV, an edge list, a matrix, GraphML or GML."
        )
    if suffix in (SUFFIX, ".xml"):
        graph = _graphml(path, reading)
    elif suffix == ".gml":
        graph = _gml(path, reading)
    elif suffix == ".npy":
        graph = _npy(path, directed, reading)
    else:
        graph = _table(path, directed, reading)
    return reading.finish(graph)


def write_graph(topology: Topology, path: Path, directed: bool = False) -> None:
    """Write GraphML, undirected if every edge goes both ways and `directed` is not asked for."""
    graph = topology.graph()
    if not directed and all(graph.has_edge(v, u) for u, v in graph.edges):
        graph = graph.to_undirected()
    # Read back as integers, names such as "7" would be sorted, and so numbered differently.
    graph.graph["text_names"] = not all(isinstance(name, int) for name in topology.names)
    nx.write_graphml(graph, path)


def _table(path: Path, directed: bool, reading: Reading) -> nx.Graph:
    text = read_text(path, MAX_TEXT_BYTES).replace("\r\n", "\n").replace("\r", "\n")
    if (count := text.count("\n")) > (limit := MAX_EDGES << directed):
        raise reading.error(0, f"it has {count:,} lines, and the limit is {limit:,}.")
    # Names that look the same are the same, however they were typed.
    text = unicodedata.normalize("NFC", text.replace("\xa0", " "))
    text = _ATTRIBUTES.sub(r"\1", text) if "{" in text else text
    lines = list(split_table(_COMMENT.sub("", text) if re.search("[#%/]", text) else text, path))
    if not lines:
        return nx.Graph()
    matrix = None if header_in(lines) else matrix_lines(lines, reading)
    graph = (read_matrix if matrix else read_edge_list)(matrix or lines, directed, reading)
    for name, line in reading.lines.items():
        if name.startswith(("#", "%", "//")) and re.search(f"(?m)^ *{re.escape(name)}", text):
            raise reading.error(line, f"{name!r:.40} is a node, and starts a comment. Quote it.")
    return graph


def _npy(path: Path, directed: bool, reading: Reading) -> nx.Graph:
    try:
        values = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError) as error:
        raise ConfigError(f"Cannot read {path} as a NumPy array: {error}.") from None
    if values.ndim != 2 or len(values) != values.shape[1] or values.dtype.kind not in "biuf":
        raise reading.error(
            0, f"it holds {values.dtype} of shape {values.shape}. Save a square matrix of numbers."
        )
    check_side(len(values), reading)
    return matrix_graph(values, range(len(values)), [0] * len(values), directed, reading)


def _graphml(path: Path, reading: Reading) -> nx.Graph:
    check_size(path, MAX_GRAPHML_BYTES)
    try:
        graph = nx.read_graphml(path)
    except _UNREADABLE as error:
        raise ConfigError(f"Cannot read {path} as GraphML: {error}.") from error
    # igraph and yEd make up ids such as n0, and keep the user's names beside them.
    made_up = all(re.fullmatch(r"n\d+", node) for node in graph)
    return _simple(graph, ["name", "label"] if made_up else [], reading)


def _gml(path: Path, reading: Reading) -> nx.Graph:
    # networkx refuses a repeated edge, unless it is told to expect some.
    text = re.sub(r"\bmultigraph\s+[01]\b", "", read_text(path, MAX_TEXT_BYTES))
    text = re.sub(r"\bgraph\s*\[", "graph [ multigraph 1 ", text, count=1)
    try:
        graph = nx.parse_gml(text, label=None)
    except (*_UNREADABLE, AttributeError, RecursionError) as error:
        raise ConfigError(f"Cannot read {path} as GML: {' '.join(str(error).split())}.") from error
    return _simple(graph, ["label", "name"], reading)


def _simple(graph: nx.Graph, name_keys: list[str], reading: Reading) -> nx.Graph:
    """Return a graph without loops or repeats, named by the first key that tells nodes apart."""
    reading.check_size(len(graph), graph.number_of_edges(), graph.is_directed())
    texts = {node: str(node) for node in graph}
    for key in name_keys:
        named = {node: str(name) for node, name in graph.nodes(key, "")}
        if len(set(named.values()) - {""}) == len(graph):
            texts = named
            break
        if any(named.values()):
            reading.remark(0, f"some node's {key} is missing or repeated, so none is used.")
    names = {} if graph.graph.get("text_names") else reading.names(texts.values())
    nodes = {node: names.get(text, text) for node, text in texts.items()}
    simple = nx.empty_graph(nodes.values(), nx.DiGraph if graph.is_directed() else nx.Graph)
    for source, target in graph.edges():
        if source == target:
            reading.remark(0, "a self-loop is left out.")
        elif simple.has_edge(nodes[source], nodes[target]):
            reading.remark(0, "a repeated edge counts once.")
        else:
            simple.add_edge(nodes[source], nodes[target])
    return simple
