"""Graphs for the resilience check, and the definition that its witnesses must meet."""

import networkx as nx

AMPLE = 600
"""Seconds that no test comes near, so that no answer depends on the machine's speed."""


def assert_witness(graph, b, faulty, left, right):
    """Make the reduced graph that the witness stands for. No node of it may reach all others."""
    assert len(faulty) <= b
    reduced = nx.DiGraph(graph)
    reduced.remove_nodes_from(faulty)
    for side in map(set, (left, right)):
        for node in side:
            dropped = [(sender, node) for sender in reduced.pred[node] if sender not in side]
            assert len(dropped) <= b
            reduced.remove_edges_from(dropped)
    assert sum(heard == 0 for _, heard in nx.condensation(reduced).in_degree) > 1


def clusters(bridges=3):
    graph = nx.union(nx.complete_graph(10), nx.complete_graph(10), rename=("paris-", "tokyo-"))
    graph.add_edges_from((f"paris-{n}", f"tokyo-{n}") for n in range(bridges))
    return graph
