"""Flower strategies with no global model. Each needs `bridge_mod` on the ClientApp."""

from typing import Any

from bridge_flower.flower.dropin.decentralised import Decentralised, Graph
from bridge_flower.flower.screening import checked_rule
from bridge_flower.rules import Bulyan, Krum, Median, Rule, TrimmedMean


class Bridge(Decentralised):
    """BRIDGE with any rule: each SuperNode keeps its own model, and screens its neighbours'.

    `graph` is a networkx graph with a node for each SuperNode, or a function from their number to
    one. The options are `FedAvg`'s, and:

    - `exact_order`: add the change that training makes to a node's own model to the screened one,
      as the paper does, instead of training from the screened one. It is unstable when a round
      holds many local steps.
    - `keep_local`: keys, with wildcards if you like, that no neighbour gets.
    - `overlay="direct"`, with the keys that docs/deployment.md lists for it.
    """

    def __init__(self, graph: Graph, rule: Rule, **options: Any) -> None:
        super().__init__(graph, checked_rule(rule), **options)


class BridgeT(Bridge):
    """`Bridge` with the coordinate-wise trimmed mean."""

    def __init__(self, graph: Graph, b: int, **options: Any) -> None:
        super().__init__(graph, TrimmedMean(b), **options)


class BridgeM(Bridge):
    """`Bridge` with the coordinate-wise median, which needs no `b`."""

    def __init__(self, graph: Graph, b: int = 0, **options: Any) -> None:
        super().__init__(graph, Median(b), **options)


class BridgeK(Bridge):
    """`Bridge` with Krum."""

    def __init__(self, graph: Graph, b: int, **options: Any) -> None:
        super().__init__(graph, Krum(b), **options)


class BridgeB(Bridge):
    """`Bridge` with Bulyan."""

    def __init__(self, graph: Graph, b: int, **options: Any) -> None:
        super().__init__(graph, Bulyan(b), **options)


class DGD(Decentralised):
    """As `Bridge`, with the Metropolis mean in place of a rule. One liar can steer it."""

    def __init__(self, graph: Graph, **options: Any) -> None:
        super().__init__(graph, None, **options)
