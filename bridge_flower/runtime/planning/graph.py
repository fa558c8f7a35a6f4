"""From a config to its graph, and what to change if that is not fit for the algorithm."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

import networkx as nx

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.star import server_screening
from bridge_flower.common import ConfigError, spelled
from bridge_flower.data.own_data import TEST, TRAIN
from bridge_flower.runtime.config.keys import Config
from bridge_flower.runtime.config.values import SERVER
from bridge_flower.runtime.planning.adversary import names_only
from bridge_flower.topology.families import FAMILIES, Shape, draw_graph
from bridge_flower.topology.files import read_graph
from bridge_flower.topology.formats.reading import by_ids, described, ids_of
from bridge_flower.topology.graph import Topology, source_components

DENSER = "use a denser graph"


def own_graph(config: Config, graph: nx.Graph | None) -> nx.Graph | None:
    """Return the graph that was given, or else the config's file, or None if it names a family."""
    if graph is None and config.topology == SERVER:
        raise ConfigError("topology=server is for simulations. Here a graph of peers is needed.")
    if graph is None and config.topology not in FAMILIES:
        graph = read_graph(Path(config.topology), config.directed)
        if ids_of(graph) and (reason := _reason_for_ids(config, graph)):
            graph = by_ids(graph, reason)
    if config.directed and graph is not None and not graph.is_directed():
        raise ConfigError("directed cannot be honoured: this graph is undirected. Leave it out.")
    return graph


def _reason_for_ids(config: Config, graph: nx.Graph) -> str:
    """Earlier releases passed over a file's labels, so a config may know its nodes by their ids."""
    if config.certs:
        return "the devices' certificates do"
    if names_only(config.byzantine, ids_of(graph)):
        return "byzantine does"
    folder = Path(config.dataset)
    files = folder.iterdir() if folder.is_absolute() and folder.is_dir() else ()
    stems = {spelled(file.stem) for file in files if file.is_file()}
    labels, ids = ({spelled(str(name)) for name in names} for names in (graph, ids_of(graph)))
    if ids <= stems or (len(stems - {TRAIN, TEST}) >= len(graph) and not labels <= stems):
        return "the data's files are not named after the labels"
    return ""


def named_graph(config: Config, min_neighbours: int) -> nx.Graph:
    shape = Shape(**{field.name: getattr(config, field.name) for field in fields(Shape)})
    return draw_graph(config.topology, shape, config.seed, min_neighbours)


def star(config: Config, with_b: Callable[[int], Algorithm]) -> Topology:
    """Return the clients and, after them, a server that is fit for the algorithm."""
    if config.nodes < (needed := server_screening(with_b(config.b)).least_clients):
        raise ConfigError(
            f"A server with {config.algorithm} and b={config.b} needs {needed} nodes, and there "
            f"are {config.nodes}. Lower b, or raise nodes."
        )
    graph = nx.empty_graph(config.nodes)
    graph.add_edges_from((node, SERVER) for node in range(config.nodes))
    return Topology.of(graph)


def numbered(config: Config, graph: nx.Graph) -> Topology:
    topology = Topology.of(graph)
    if config.nodes != len(topology) and "nodes" in config.model_fields_set:
        raise ConfigError(
            f"nodes={config.nodes}, but the graph has {len(topology)}. Leave nodes out."
        )
    return topology


def check_degrees(
    name: str, with_b: Callable[[int], Algorithm], b: int, topology: Topology, denser: str = DENSER
) -> None:
    degrees = topology.degrees
    least, needed = min(degrees), with_b(b).min_neighbours
    if least >= needed:
        return
    fitting = [c for c in range(min(b, least + 1)) if with_b(c).min_neighbours <= least]
    mend = f"Lower b to {fitting[-1]}, or {denser}" if fitting else denser.capitalize()
    raise ConfigError(
        f"{name} with b={b} needs {needed} neighbour{'s' * (needed != 1)}; "
        f"node {topology.names[degrees.index(least)]} has {least}. {mend}."
    )


def check_connected(graph: nx.Graph, denser: str = DENSER) -> None:
    if len(pieces := sorted(source_components(graph), key=len)) == 1:
        return
    one, other = (next(node for node in graph if node in pieces[at]) for at in (0, -1))
    raise ConfigError(
        f"The graph is not connected: no node can reach both {described(graph, one)} and "
        f"{described(graph, other)}. {denser.capitalize()}."
    )


def cautions(algorithm: Algorithm, topology: Topology) -> list[str]:
    degrees = topology.degrees
    return [
        f"{degrees.count(degree)} of the nodes have exactly {degree} neighbours: {caution}. "
        f"Lower b, or {DENSER}."
        for degree in sorted(set(degrees))
        if (caution := algorithm.caution(degree))
    ]
