"""BRIDGE's connectivity condition. docs/data.md states it.

For n nodes, four proofs are tried:

- Every node has more than (n + 3b − 2) / 2 neighbours.
- A clique of 3b + 1 nodes grows into the whole graph, by adding nodes that have 2b + 1 neighbours
  in it.
- The Laplacian's second-smallest eigenvalue exceeds 3b. This is tried for up to 6,000 nodes.
- An exhaustive search, for up to 1,000 nodes, finds no split.
"""
