"""How the training samples are shared among the nodes. Every sample goes to exactly one node."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from bridge_flower.common import ConfigError, Indices

Labels = NDArray[np.int64]


def _iid(labels: Labels, nodes: int, alpha: float, rng: Generator) -> Indices:
    return rng.permutation(len(labels)) % nodes


def _by_class(per_node: int, labels: Labels, nodes: int, rng: Generator) -> Indices:
    """Give each node exactly `per_node` classes, and share each class among its holders."""
    classes = np.unique(labels)
    if nodes * per_node < len(classes):
        raise ConfigError(
            f"{nodes} nodes with {per_node} of {len(classes)} classes each would leave some out. "
            f"Use at least {-(-len(classes) // per_node)} nodes, or another partition."
        )
    drawn: list[int] = []
    while len(drawn) < nodes * per_node:
        more = rng.permutation(classes).tolist()
        if len(drawn) % per_node and more[0] == drawn[-1]:  # one node would get a class twice
            more.reverse()
        drawn += more
    assigned = np.array(drawn[: nodes * per_node])
    owners = np.empty(len(labels), np.intp)
    for label in classes:
        holders = np.flatnonzero(assigned == label) // per_node
        rows = rng.permutation(np.flatnonzero(labels == label))
        if len(rows) < len(holders):
            raise ConfigError(
                f"Class {label} has {len(rows)} samples for {len(holders)} nodes. Use fewer nodes."
            )
        owners[rows] = np.resize(holders, len(rows))
    return owners


def _dirichlet(labels: Labels, nodes: int, alpha: float, rng: Generator) -> Indices:
    """Share each class in Dirichlet(alpha) proportions, after giving every node one sample."""
    owners = np.empty(len(labels), np.intp)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        owners[rows] = rng.choice(nodes, len(rows), p=rng.dirichlet(np.full(nodes, alpha)))
    owners[rng.choice(len(labels), nodes, replace=False)] = np.arange(nodes)
    return owners


PARTITIONS: dict[str, Callable[[Labels, int, float, Generator], Indices]] = {
    "iid": _iid,
    "one-class": lambda labels, nodes, alpha, rng: _by_class(1, labels, nodes, rng),
    "two-class": lambda labels, nodes, alpha, rng: _by_class(2, labels, nodes, rng),
    "dirichlet": _dirichlet,
}
"""Each returns the node that owns each sample."""


def partition(name: str, labels: Labels, nodes: int, alpha: float, rng: Generator) -> list[Indices]:
    """Return the rows of each node's samples."""
    if nodes > len(labels):
        raise ConfigError(
            f"{nodes} nodes cannot share {len(labels)} training samples. "
            "Use fewer nodes, or a larger data set."
        )
    owners = PARTITIONS[name](labels, nodes, alpha, rng)
    ends = np.cumsum(np.bincount(owners, minlength=nodes))
    return np.split(np.argsort(owners, kind="stable"), ends[:-1])
