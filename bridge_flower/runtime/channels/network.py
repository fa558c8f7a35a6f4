"""A simulated network, whose edges come and go, and whose messages are lost or late."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bridge_flower.common import Clock, Indices, Mask, Purpose, State, Vector, stream
from bridge_flower.common.gpu import beside, library_of
from bridge_flower.runtime.channels.mail import Links
from bridge_flower.topology.graph import Topology

SENT = "network.sent"
"""A node's earlier vectors, which a delayed packet stands for."""


class _RoundGraph(NamedTuple):
    """The edges that are up in one round."""

    round: int
    up: list[Mask]
    """For each node, which of its incoming edges are up."""
    degrees: Indices
    """How many nodes each node hears."""
    listeners: Indices
    """How many nodes hear each node."""


@dataclass
class Network:
    """Every draw depends on the seed and the clock alone, so all hosts make the same ones."""

    topology: Topology
    seed: int
    edge_uptime: float = 1.0
    message_loss: float = 0.0
    max_delay: int = 0
    _round_graph: _RoundGraph | None = field(default=None, init=False, repr=False)
    """The latest draw, kept for all the nodes until another round is asked for."""

    def links(self, node: int, clock: Clock) -> Links:
        links = self._edges_up(node, clock.round)
        if not (self.message_loss or self.max_delay):
            return links
        rng = stream(self.seed, Purpose.DELIVERY, node, clock.round, clock.exchange)
        kept = rng.random(len(links.senders)) >= self.message_loss
        ages = rng.integers(0, self.max_delay + 1, len(kept))[kept]
        chosen = links.senders[kept], links.positions[kept], links.weights[kept]
        return Links(*chosen, links.listeners, len(kept) - len(ages), ages)

    def start(self, vector: Vector) -> State:
        return (
            {SENT: library_of(vector).tile(vector, (self.max_delay, 1))} if self.max_delay else {}
        )

    def packet(self, state: State, vector: Vector) -> Vector:
        """Put a node's earlier vectors under its latest, for each receiver to take one."""
        if not self.max_delay:
            return vector
        stacked: Vector = library_of(vector).vstack([vector, beside(state[SENT], vector)])
        return stacked

    def remember(self, state: State, vector: Vector) -> State:
        return {SENT: self.packet(state, vector)[:-1]} if self.max_delay else {}

    def _edges_up(self, node: int, round: int) -> Links:
        neighbourhood = self.topology.neighbourhoods[node]
        if self.edge_uptime == 1:
            return Links.all_of(neighbourhood)
        if self._round_graph is None or self._round_graph.round != round:
            self._round_graph = self._draw(round)
        _, up, degrees, listeners = self._round_graph
        senders = neighbourhood.senders[up[node]]
        weights = 1 / (1 + np.maximum(len(senders), degrees[senders]))
        return Links(senders, np.flatnonzero(up[node]), weights, int(listeners[node]))

    def _draw(self, round: int) -> _RoundGraph:
        senders, receivers, pairs = self._numbered_edges
        draws = stream(self.seed, Purpose.EDGES, 0, round).random(len(pairs))
        up = draws[pairs] < self.edge_uptime
        degrees, listeners = (
            np.bincount(ends[up], minlength=len(self.topology)) for ends in (receivers, senders)
        )
        by_node = np.split(up, np.cumsum(self.topology.degrees)[:-1])
        return _RoundGraph(round, by_node, degrees, listeners)

    @cached_property
    def _numbered_edges(self) -> tuple[Indices, Indices, Indices]:
        """Each edge's two ends, and a number that it shares with its reverse."""
        nodes = len(self.topology)
        senders, receivers = self.topology.edges()
        keys = np.minimum(senders, receivers) * nodes + np.maximum(senders, receivers)
        return senders, receivers, np.unique(keys, return_inverse=True)[1]
