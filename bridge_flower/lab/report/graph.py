"""A run's graph, with its faulty nodes and the detector's suspects."""

from typing import Any

import networkx as nx
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bridge_flower.common import ConfigError
from bridge_flower.lab.report.study import Run
from bridge_flower.lab.report.style import shortened
from bridge_flower.lab.sweep.baselines import ATTACK_KEYS
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.config.reading import GRAPH, read_keys
from bridge_flower.runtime.config.values import SERVER
from bridge_flower.runtime.planning.make import plan_without_data
from bridge_flower.topology.files import read_graph
from bridge_flower.topology.graph import Topology

MOST_NODES = 400
_ALL_NAMED = 60
"""In a larger graph only the faulty and the flagged are named."""
_SHORT_NAME, _LONGEST_NAME = len(SERVER), 18
_HONEST, _FAULTY, _FLAGGED = "#88CCEE", "#CC6677", "#332288"


def topology_of(run: Run) -> Topology:
    """Make a run's graph again from its config, and check that it is the same."""
    if run.keys["nodes"] > MOST_NODES or run.summary.get("nodes", 0) > MOST_NODES:
        raise ConfigError(f"It has over {MOST_NODES} nodes.")
    keys = read_keys(run.path / "config.toml")
    if keys.get("topology") == str(run.path / GRAPH):  # it need not be fit for a new run
        topology = Topology.of(read_graph(run.path / GRAPH))
    else:
        plain = {key: value for key, value in keys.items() if key not in ATTACK_KEYS}
        topology = plan_without_data(make_config(plain)).topology
    if run.summary.get("identity", {}).get("topology", topology.digest()) != topology.digest():
        raise ConfigError("Its keys no longer give the graph that the run had.")
    if (device := run.summary.get("identity", {}).get("node")) is None or not any(topology.degrees):
        return topology
    graph = topology.graph()  # a member that has left a fleet stays in it, with no edges
    graph.remove_nodes_from([name for name in nx.isolates(graph) if str(name) != device])
    return Topology.of(graph)


def draw_graph(run: Run, topology: Topology) -> Figure:
    names = [str(name) for name in topology.names]
    faulty = np.isin(names, [str(name) for name in run.summary.get("byzantine", [])])
    suspects = run.summary.get("suspects", [])
    flagged = np.isin(names, [str(entry["node"]) for entry in suspects if entry["flagged_by"]])
    graph = nx.empty_graph(len(names))
    for node, neighbourhood in enumerate(topology.neighbourhoods):
        graph.add_edges_from((node, sender) for sender in neighbourhood.senders.tolist())
    # A dense graph has no shape to show, and springs would only pile its nodes up.
    dense = nx.density(graph) > 0.3 or not nx.is_connected(graph)
    if run.keys["topology"] == SERVER:  # it is the last node
        *clients, server = graph
        dense, layout = True, nx.circular_layout(clients) | {server: np.zeros(2)}
    else:
        layout = nx.circular_layout(graph) if dense else nx.kamada_kawai_layout(graph)
    is_radial = dense and max(map(len, names)) > _SHORT_NAME  # level names would run together
    places = np.array([layout[node] for node in graph])

    figure = Figure(figsize=(4.8, 4.6), layout="constrained")
    reach = 1.2 + 0.04 * min(max(map(len, names)), _LONGEST_NAME) * is_radial
    axes = figure.add_subplot(aspect="equal", xlim=(-reach, reach), ylim=(-reach, reach))
    axes.set_axis_off()
    edges = np.array(graph.edges, int).reshape(-1, 2)
    tainted, faint = faulty[edges].any(axis=1), min(0.5, 6 / max(1, len(edges)) ** 0.5)
    for chosen, colour, alpha in ((~tainted, "#777777", faint), (tainted, _FAULTY, 0.6)):
        segments = list(places[edges[chosen]])
        axes.add_collection(LineCollection(segments, colors=colour, alpha=alpha, linewidths=0.45))

    size = float(np.clip(55 / len(names) ** 0.5, 3, 9))
    kinds = [
        ("honest", ~faulty, "o", size, _HONEST, "white"),
        ("faulty", faulty, "s", size, _FAULTY, "white"),
        *[("flagged by a neighbour", flagged, "o", 1.8 * size, "none", _FLAGGED)] * bool(suspects),
    ]
    handles: list[Line2D] = []
    for label, chosen, marker, across, fill, rim in kinds:
        handles += axes.plot(
            *places[chosen].T, marker, ms=across, mfc=fill, mec=rim, label=label, clip_on=False
        )
    for node in np.flatnonzero(faulty | flagged | (len(names) <= _ALL_NAMED)).tolist():
        radius = np.linalg.norm(places[node])
        x, y = places[node] / radius if dense and radius else (0, 1)
        axes.annotate(
            shortened(names[node], _LONGEST_NAME),
            places[node],
            (1.1 * size * x, 1.1 * size * y),
            textcoords="offset points",
            size=6.5,
            weight="bold" if faulty[node] else "normal",
            **_alignment(x, y, is_radial and bool(radius)),
        )
    figure.legend(handles=handles, loc="outside lower center", ncols=3)
    return figure


def _alignment(x: float, y: float, is_radial: bool) -> dict[str, Any]:
    """Return how to set a name that lies in the direction (x, y) from its node."""
    if is_radial:
        upright = np.degrees(np.arctan2(y if x >= 0 else -y, abs(x)))
        side = "left" if x >= 0 else "right"
        return {"rotation": upright, "rotation_mode": "anchor", "ha": side, "va": "center"}
    return {
        "ha": "left" if x > 0.3 else "right" if x < -0.3 else "center",
        "va": "bottom" if y > 0.3 else "top" if y < -0.3 else "center",
    }
