"""Which nodes share a host."""

import math
from collections.abc import Sequence
from importlib.util import find_spec

import networkx as nx
import numpy as np

from bridge_flower.common import Indices
from bridge_flower.topology.graph import Topology

_SLACK = 1.02
"""How much more than its share a host may hold. Every round waits for the fullest."""


def place(topology: Topology, nodes: Sequence[int], hosts: int) -> list[list[int]]:
    """Share the nodes out evenly, so that few edges cross between hosts.

    METIS proposes a split, or bisection does where METIS is not installed, as on aarch64.
    Runs of consecutive nodes stand, unless that split is as even and cuts fewer.
    """
    owners = np.arange(len(nodes)) * hosts // len(nodes)
    if 1 < hosts < len(nodes):
        senders, receivers = topology.edges()
        propose = _metis if find_spec("pymetis") else _bisection
        proposed = propose(senders, receivers, len(topology), hosts)
        sizes = np.bincount(proposed, minlength=hosts)
        most = max(math.ceil(len(nodes) / hosts), _SLACK * len(nodes) / hosts)
        if sizes.min() > 0 and sizes.max() <= most:
            owners = min(owners, proposed, key=lambda of: (of[senders] != of[receivers]).sum())
    return [np.asarray(nodes)[owners == host].tolist() for host in range(hosts)]


def _metis(senders: Indices, receivers: Indices, nodes: int, parts: int) -> Indices:
    import pymetis
    from scipy import sparse

    edges = sparse.csr_array((np.ones(len(senders), bool), (senders, receivers)), (nodes, nodes))
    both_ways = edges + edges.T
    adjacency = pymetis.CSRAdjacency(both_ways.indptr, both_ways.indices)
    return np.array(pymetis.part_graph(parts, adjacency, recursive=True).vertex_part, np.intp)


def _bisection(senders: Indices, receivers: Indices, nodes: int, parts: int) -> Indices:
    """Halve the graph again and again, each time in breadth-first order from an outer node."""
    graph = nx.empty_graph(nodes)
    graph.add_edges_from(zip(senders.tolist(), receivers.tolist(), strict=True))
    owners = np.arange(nodes) * parts // nodes

    def ordered(members: list[int], start: int) -> list[int]:
        shares = owners[start : start + len(members)]
        if shares[0] == shares[-1]:
            return members
        order = list(nx.utils.cuthill_mckee_ordering(graph.subgraph(members).copy()))
        half = int(np.sum(shares <= (shares[0] + shares[-1]) // 2))
        return ordered(order[:half], start) + ordered(order[half:], start + half)

    return owners[np.argsort(ordered(list(graph), 0))]
