"""A run's graph, with its faulty nodes and the detector's suspects."""

import networkx as nx
import numpy as np

from bridge_flower.common import ConfigError
from bridge_flower.lab.drawing.graph import Drawing, Edge, Node, Tone, places
from bridge_flower.lab.report.study import Run
from bridge_flower.lab.text import shown
from bridge_flower.runtime.config.attackers import ATTACK_KEYS
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.config.reading import GRAPH, stored_keys
from bridge_flower.runtime.planning.make import plan_without_data
from bridge_flower.topology.files import read_graph
from bridge_flower.topology.graph import Topology

MOST_NODES = 400
_BYZANTINE = "set to be Byzantine"
_EDGE_LEGEND: dict[Tone, str] = {"plain": "edge", "warning": "edge of a Byzantine node"}


def drawing_of(run: Run) -> Drawing:
    topology = _topology_of(run)
    names = list(map(str, topology.names))
    faulty = [name in run.faulty for name in names]
    pairs = np.unique(np.sort(np.column_stack(topology.edges())), axis=0).tolist()
    legend: dict[Tone, str] = {"good": "honest", "warning": _BYZANTINE}
    tones: list[Tone] = ["warning" if each else "good" for each in faulty]
    if run.device is not None:
        if run.device not in names:
            raise ConfigError("The folder does not hold the nodes' names.")
        legend = {"good": "this device", "plain": "another"}
        tones = ["good" if name == run.device else "plain" for name in names]
    nodes, flagged = [], run.flagged
    for name, tone, (x, y) in zip(names, tones, places(len(names), pairs), strict=True):
        tips = [_BYZANTINE] * (name in run.faulty) + ([flagged[name]] if name in flagged else [])
        nodes.append(Node(shown(name), tone, ", ".join(tips), x, y, ringed=name in flagged))
    edges = [Edge(u, v, "warning" if faulty[u] or faulty[v] else "plain") for u, v in pairs]
    return Drawing(nodes, edges, legend, _EDGE_LEGEND, "flagged" * ("suspects" in run.summary))


def _topology_of(run: Run) -> Topology:
    """Make a run's graph again from its config, and check that it is the same."""
    if run.keys["nodes"] > MOST_NODES or run.summary.get("nodes", 0) > MOST_NODES:
        raise ConfigError(f"It has over {MOST_NODES} nodes.")
    keys = stored_keys(run.path)
    if keys.get("topology") == str(run.path / GRAPH):  # it need not be fit for a new run
        topology = Topology.of(read_graph(run.path / GRAPH))
    else:
        plain = {key: value for key, value in keys.items() if key not in ATTACK_KEYS}
        topology = plan_without_data(make_config(plain)).topology
    if run.identity.get("topology", topology.digest()) != topology.digest():
        raise ConfigError("Its keys no longer give the graph that the run had.")
    if run.device is None or not any(topology.degrees):
        return topology
    graph = topology.graph()  # a member that has left a fleet stays in it, with no edges
    graph.remove_nodes_from([name for name in nx.isolates(graph) if str(name) != run.device])
    return Topology.of(graph)
