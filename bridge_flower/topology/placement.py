"""Which nodes share a host."""

import math
from collections.abc import Sequence

import numpy as np

from bridge_flower.common import Indices
from bridge_flower.topology.graph import Topology

_SLACK = 1.02
"""How much more than its share a host may hold. Every round waits for the fullest."""


def place(topology: Topology, nodes: Sequence[int], hosts: int) -> list[list[int]]:
    """Share the nodes out evenly, so that few edges cross between hosts.

    METIS proposes a split. Runs of consecutive nodes stand, unless it is as even and cuts fewer.
    """
    owners = np.arange(len(nodes)) * hosts // len(nodes)
    if 1 < hosts < len(nodes):
        senders, receivers = topology.edges()
        proposed = _metis(senders, receivers, len(topology), hosts)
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
