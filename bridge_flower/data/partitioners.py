"""A partitioner of Flower Datasets, in place of one of our partitions."""

import copy

import numpy as np

from bridge_flower.common import ConfigError, Indices, load_users, users_code
from bridge_flower.data.samples import Labels


def partition_by(name: str, labels: Labels, nodes: int) -> list[Indices]:
    """Return each node's rows. The partitioner sees a data set with one column to use, `label`."""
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
