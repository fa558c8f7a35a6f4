"""Graphs on disk.

If every node has a unique `label`, the labels are the names, and otherwise the ids are. In GraphML,
JSON and DOT, the ids also stay if `byzantine`, a federation's addresses or the data files use them,
or if the run has `certs`. Made-up GraphML ids such as `n0` always give way to unique labels.
"""

import re
import unicodedata
from contextlib import suppress
from pathlib import Path

import networkx as nx
import numpy as np

from bridge_flower.common import ConfigError
from bridge_flower.common.text import check_memory, check_size, parsing, read_text, split_table
from bridge_flower.topology.families import MAX_EDGES
from bridge_flower.topology.formats import dot
from bridge_flower.topology.formats.edge_list import header_in, read_edge_list
from bridge_flower.topology.formats.matrix import check_side, matrix_graph, read_matrix
from bridge_flower.topology.formats.matrix_market import read_matrix_market
from bridge_flower.topology.formats.node_link import read_node_link
from bridge_flower.topology.formats.pajek import read_pajek
from bridge_flower.topology.formats.reading import SHEET_ERROR, Reading, labelled, simple
from bridge_flower.topology.graph import Topology

SUFFIX = ".graphml"
"""Of the graph in a run's folder."""
MAX_TEXT_BYTES = 100_000_000
MAX_GRAPHML_BYTES = 1_000_000_000
"""Enough for the largest graph, as a run writes it."""

_MEMORY_PER_BYTE = 30
"""About what a file takes once networkx holds it, as measured on GraphML."""

_GRAPHML = (SUFFIX, ".xml")
_READERS = {".json": read_node_link, ".mtx": read_matrix_market, ".net": read_pajek}
# Some of these would pass for an edge list, and mean something else.
_FOREIGN = ".adjlist .gexf .gz .npz .ods .toml .xls .xlsx .yaml .zip"
_COMMENT = re.compile(rf'(?m)^[ \t]*(?!{SHEET_ERROR})(?:#|%|//).*|[ \t]#[ \t][^"\n,;\t]*$')
# networkx ends each line with a dict, whose commas would pass for separators.
_ATTRIBUTES = re.compile(r"(?m)^([^{\n]*)[ \t,;]\{(?:['\"].*)?\}[ \t]*$")


def read_graph(path: Path, directed: bool = False) -> nx.Graph:
    """Read a graph. If all its names spell integers, they become such.

    `directed` is for the files that do not say it themselves.
    """
    reading, suffix = Reading(path), path.suffix.lower()
    if suffix in _FOREIGN.split():
        raise ConfigError(
            f"Cannot read {path}. Save the graph as CSV, an edge list, a matrix, GraphML, GML, "
            "Matrix Market, Pajek, node-link JSON or DOT."
        )
    with suppress(MemoryError):  # leaving the block frees what was read so far
        return reading.finish(_read(path, suffix, directed, reading))
    raise reading.error(0, "it does not fit in this process's memory. Use a smaller graph.")


def write_graph(topology: Topology, path: Path, directed: bool = False) -> None:
    """Write GraphML, undirected if every edge goes both ways and `directed` is not asked for."""
    graph = topology.graph()
    if not directed and all(graph.has_edge(v, u) for u, v in graph.edges):
        graph = graph.to_undirected()
    # Read back as integers, names such as "7" would be sorted, and so numbered differently.
    graph.graph["text_names"] = not all(isinstance(name, int) for name in topology.names)
    nx.write_graphml(graph, path)


def _read(path: Path, suffix: str, directed: bool, reading: Reading) -> nx.Graph:
    if suffix == ".npy":
        return _npy(path, directed, reading)
    check_size(path, MAX_GRAPHML_BYTES if suffix in _GRAPHML else MAX_TEXT_BYTES)
    if suffix in _GRAPHML or suffix == ".gml" or suffix in _READERS:
        check_memory(path, _MEMORY_PER_BYTE)
    if suffix in _GRAPHML:
        return _graphml(path, reading)
    if suffix == ".gml":
        return _gml(path, reading)
    if suffix in (".dot", ".gv"):
        return dot.read_dot(read_text(path, dot.MAX_BYTES), reading)
    if reader := _READERS.get(suffix):
        return reader(read_text(path, MAX_TEXT_BYTES), directed, reading)
    return _table(path, directed, reading)


def _table(path: Path, directed: bool, reading: Reading) -> nx.Graph:
    text = read_text(path, MAX_TEXT_BYTES).replace("\r\n", "\n").replace("\r", "\n")
    if (count := text.count("\n")) > (limit := MAX_EDGES << directed):
        raise reading.error(0, f"it has {count:,} lines, and the limit is {limit:,}.")
    # Names that look the same are the same, however they were typed.
    text = unicodedata.normalize("NFC", text.replace("\xa0", " "))
    text = _ATTRIBUTES.sub(r"\1", text) if "{" in text else text
    plain = _COMMENT.sub("", text) if re.search("[#%/]", text) else text
    if not (lines := [line.trimmed() for line in split_table(plain, path)]):
        return nx.Graph()
    if header_in(lines) or (graph := read_matrix(lines, directed, reading)) is None:
        graph = read_edge_list(lines, directed, reading)
    for name, line in reading.lines.items():
        if name.startswith(("#", "%", "//")) and re.search(f"(?m)^ *{re.escape(name)}", text):
            raise reading.error(line, f"{name!r:.40} is a node, and starts a comment. Quote it.")
    return graph


def _npy(path: Path, directed: bool, reading: Reading) -> nx.Graph:
    with parsing(path, "a NumPy array"):
        values = np.lib.format.open_memmap(path, "r")
    if values.ndim != 2 or len(values) != values.shape[1] or values.dtype.kind not in "biuf":
        raise reading.error(
            0, f"it holds {values.dtype} of shape {values.shape}. Save a square matrix of numbers."
        )
    check_side(len(values), reading)
    return matrix_graph(values, range(len(values)), [0] * len(values), directed, reading)


def _graphml(path: Path, reading: Reading) -> nx.Graph:
    with parsing(path, "GraphML"):
        reading.check_size(*_tags_in(path), directed=True)
        graph = nx.read_graphml(path)
    # igraph and yEd make up ids such as n0, and keep the user's names beside them.
    if all(re.fullmatch(r"n\d+", node) for node in graph):
        return simple(graph, ["name", "label"], reading)
    return labelled(graph, ["label"], reading)


def _tags_in(path: Path) -> tuple[int, int]:
    """Count nodes and edges far quicker than a parser can. A few may be missed."""
    nodes = edges = 0
    with path.open("rb") as file:
        while path.is_file() and (piece := file.read(2**24)):  # a pipe can be read only once
            nodes, edges = nodes + piece.count(b"<node "), edges + piece.count(b"<edge ")
    return nodes, edges


def _gml(path: Path, reading: Reading) -> nx.Graph:
    # networkx refuses a repeated edge, unless it is told to expect some.
    text = re.sub(r"\bmultigraph\s+[01]\b", "", read_text(path, MAX_TEXT_BYTES))
    text = re.sub(r"\bgraph\s*\[", "graph [ multigraph 1 ", text, count=1)
    with parsing(path, "GML"):
        graph = nx.parse_gml(text, label=None)
    return simple(graph, ["label", "name"], reading)
