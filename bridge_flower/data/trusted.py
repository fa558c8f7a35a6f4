"""The samples that a defence may trust, and the forms of the key that names them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bridge_flower.common import ConfigError, Indices, Purpose, spelled, stream
from bridge_flower.data.samples import Dataset, Samples

OWN = "own"
"""Each node trusts its own training samples."""
BATCH = 128
"""The most trusted samples that a node or a server uses in one round."""
MOST_FOR_REPAIR = 4096
"""A repair holds its samples in memory, and a node's own may be far more."""
NEEDS_SERVER = (
    "only a simulated server can take samples from an app's clients, and no graph or real device. "
    "Set topology=server, or name a function that gives a loss or a Trusted, as "
    "trusted=module:function"
)


def names_a_function(trusted: int | str) -> bool:
    """Say whether it is `module:name` or `file.py:name`, as for an app."""
    return bool(re.fullmatch(r"([\w.]+|.+\.py):(?!\d)[\w.]+", str(trusted)))


def names_a_path(trusted: int | str) -> bool:
    is_other = re.fullmatch(f"-?[0-9]*|{OWN}", spelled(str(trusted))) or names_a_function(trusted)
    return not is_other


@dataclass(frozen=True)
class TrustedSamples:
    samples: Samples
    rows: Sequence[Indices]
    """The nodes take these in turn, so a single entry is common to all."""

    def batch(self, seed: int, node: int, number: int) -> Indices:
        if len(rows := self.rows[node % len(self.rows)]) <= BATCH:
            return rows
        return stream(seed, Purpose.TRUSTED, node, number, 1).choice(rows, BATCH, replace=False)

    def batches(self, seed: int, node: int) -> list[Indices]:
        """Return the rows on which a node's model is repaired."""
        rows = stream(seed, Purpose.TRUSTED, exchange=2).permutation(
            self.rows[node % len(self.rows)]
        )
        return np.split(rows[:MOST_FOR_REPAIR], range(BATCH, len(rows[:MOST_FOR_REPAIR]), BATCH))

    def check_has_classes(self, data: Dataset) -> None:
        """Without a bias for each class, a lacking one cannot be left out of the loss."""
        if not data.classes or data.train.labels.ndim > 1:
            return
        taught = np.unique(data.train.labels)
        if any(len(np.setdiff1d(taught, self.samples.labels[rows])) for rows in self.rows):
            raise ConfigError(
                "The trusted samples lack a class, and would erase it. Trust samples of every "
                "class, or end the model with a layer that has a bias for each."
            )


def set_aside(data: Dataset, shards: Sequence[Indices], count: int, seed: int) -> Indices:
    """Draw training rows, evenly from the classes, and first from those that no node holds.

    Each node keeps a sample, and each class keeps half of its own, or a rare one could be lost.
    """
    if data.test is data.train:
        raise ConfigError(
            f"trusted={count} cannot be honoured: this device is scored on its training samples. "
            "Give it test samples too, or name a file of trusted ones."
        )
    labels = data.train.labels if data.classes else np.zeros(len(data.train), np.int64)
    rows = stream(seed, Purpose.TRUSTED).permutation(len(labels))
    rows = rows[~np.isin(rows, [shard[0] for shard in shards])]
    rows = rows[np.isin(rows, np.concatenate(shards)).argsort(kind="stable")]
    by_class = labels[rows].argsort(kind="stable")
    ranks, ordered = np.empty(len(rows), np.intp), labels[rows[by_class]]
    ranks[by_class] = np.arange(len(rows)) - ordered.searchsorted(ordered)
    spare = ranks < np.bincount(labels)[labels[rows]] // 2
    if count > spare.sum():
        raise ConfigError(
            f"trusted={count}, but only {spare.sum():,} of the {len(labels):,} training samples "
            "can be spared. Lower it."
        )
    return np.sort(rows[spare][ranks[spare].argsort(kind="stable")[:count]])
