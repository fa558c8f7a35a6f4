"""Who hears whom."""

import hashlib
import json
from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Integral
from typing import Self

import networkx as nx
import numpy as np

from bridge_flower.common import ConfigError, Indices, Vector


@dataclass(frozen=True)
class Neighbourhood:
    """All that a node knows of the graph."""

    senders: Indices
    """The nodes that it hears, in ascending order."""
    weights: Vector
    """Their Metropolis weights."""
    listeners: int
    """How many nodes hear it."""


@dataclass(frozen=True)
class Topology:
    """A graph whose nodes are numbered from 0. An edge from u to v means that v hears u."""

    names: list[Hashable]
    neighbourhoods: list[Neighbourhood]

    @classmethod
    def of(cls, graph: nx.Graph) -> Self:
        """Number a networkx graph: in order of name if all are integers, else in its own order.

        Self-loops, parallel edges and attributes are ignored.
        """
        if not isinstance(graph, nx.Graph) or len(graph) == 0:
            raise ConfigError(f"The graph must be a networkx graph with nodes; got {graph!r:.60}.")
        names: list[Hashable] = list(graph)
        if all(isinstance(name, Integral) for name in graph):
            names = [*sorted(map(int, graph))]
        index = {name: number for number, name in enumerate(names)}
        heard = graph.pred if graph.is_directed() else graph.adj
        senders = []
        for node, name in enumerate(names):
            row = np.fromiter(map(index.__getitem__, heard[name]), np.intp)
            senders.append(np.sort(row[row != node]))
        degrees = np.array([len(row) for row in senders])
        listeners = np.bincount(np.concatenate(senders), minlength=len(names))
        neighbourhoods = [
            Neighbourhood(row, 1 / (1 + np.maximum(len(row), degrees[row])), int(count))
            for row, count in zip(senders, listeners, strict=True)
        ]
        return cls(names, neighbourhoods)

    def __len__(self) -> int:
        return len(self.names)

    def graph(self) -> nx.DiGraph:
        """Return a graph that `of` numbers in the same way."""
        graph = nx.DiGraph()
        graph.add_nodes_from(self.names)
        for name, neighbourhood in zip(self.names, self.neighbourhoods, strict=True):
            graph.add_edges_from((self.names[sender], name) for sender in neighbourhood.senders)
        return graph

    def edges(self) -> tuple[Indices, Indices]:
        """Return the sender and the receiver of each edge, in order of receiver."""
        senders = np.concatenate([each.senders for each in self.neighbourhoods])
        return senders, np.repeat(np.arange(len(self)), self.degrees)

    def digest(self) -> str:
        edges = [neighbourhood.senders.tolist() for neighbourhood in self.neighbourhoods]
        return hashlib.sha256(json.dumps(edges).encode()).hexdigest()[:16]

    @property
    def degrees(self) -> list[int]:
        return [len(neighbourhood.senders) for neighbourhood in self.neighbourhoods]


def is_connected(graph: nx.Graph) -> bool:
    """Say whether some node can reach all the others, without which they can never agree."""
    return len(source_components(graph)) == 1


def source_components(graph: nx.Graph) -> list[set[Hashable]]:
    """Return the groups of nodes that all reach each other, and that no other node reaches."""
    if not graph.is_directed():
        return list(nx.connected_components(graph))
    parts = nx.condensation(graph)
    return [parts.nodes[part]["members"] for part, heard in parts.in_degree if not heard]
