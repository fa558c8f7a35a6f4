"""Graphs on disk, as GraphML."""

import re
from pathlib import Path
from xml.etree.ElementTree import ParseError

import networkx as nx

from bridge_flower.common import ConfigError
from bridge_flower.topology.graph import Topology

SUFFIX = ".graphml"


def read_graph(path: Path) -> nx.Graph:
    """Read a graph. GraphML names are text; if all of them spell integers, they become such."""
    try:
        graph = nx.read_graphml(path)
    except (OSError, ParseError, nx.NetworkXError, KeyError, ValueError) as error:
        raise ConfigError(f"Cannot read {path} as GraphML: {error}.") from error
    spell_integers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in graph)
    if spell_integers and not graph.graph.get("text_names"):
        return nx.relabel_nodes(graph, int)
    return graph


def write_graph(topology: Topology, path: Path) -> None:
    graph = topology.graph()
    # Read back as integers, names such as "7" would be sorted, and so numbered differently.
    graph.graph["text_names"] = not all(isinstance(name, int) for name in topology.names)
    nx.write_graphml(graph, path)
