"""How the training samples are shared among the nodes: by us, or by Flower Datasets."""

import copy
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from bridge_flower.common import ConfigError, Indices, load_users, users_code
from bridge_flower.data.samples import Labels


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
"""Each returns the node that owns each sample. Every sample goes to exactly one node."""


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


def partition_by(name: str, labels: Labels, nodes: int) -> list[Indices]:
    """Return each node's rows by a partitioner, which sees one column to use, `label`."""
    try:
        import datasets
        from flwr_datasets.partitioner import Partitioner
    except ImportError:
        raise ConfigError(
            "A partitioner needs Flower Datasets. Install bridge-flower with the extra [datasets]."
        ) from None
    found = load_users("partition", name)
    with users_code(f"The partitioner {name}"):
        # A partitioner takes a data set only once.
        partitioner = copy.deepcopy(found) if isinstance(found, Partitioner) else found(nodes)
        columns = {"label": labels, "row": np.arange(len(labels))}
        # Some cut the data set as it stands, and a user's file may be sorted by class.
        order = np.random.default_rng(0).permutation(len(labels))
        partitioner.dataset = datasets.Dataset.from_dict({k: v[order] for k, v in columns.items()})
        if (count := partitioner.num_partitions) != nodes:
            raise ConfigError(f"{name} makes {count} partitions, for {nodes} nodes.")
        shards = [partitioner.load_partition(node)[:]["row"] for node in range(nodes)]
    if not all(shards):
        raise ConfigError(f"{name} leaves a node without samples. Use fewer nodes.")
    return [np.sort(np.array(rows, np.intp)) for rows in shards]
