"""The keys that the user's data settles: the problem, and the learning rate."""

import math
from collections.abc import Sequence

import numpy as np

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.optimiser import SGD
from bridge_flower.common import Indices
from bridge_flower.data.curvature import Curvature
from bridge_flower.data.samples import Dataset
from bridge_flower.data.schema import load_schema
from bridge_flower.runtime.config.keys import Config
from bridge_flower.runtime.config.values import AUTO
from bridge_flower.runtime.planning.task import check_agrees
from bridge_flower.tasks.models.rates import rate_for, schema_rate, stable_rate


def auto_rate(rate: float, algorithm: Algorithm) -> float:
    return float(f"{rate * algorithm.rate_factor:.3g}")


def settled_by_schema(config: Config, algorithm: Algorithm) -> dict[str, object]:
    """The schema's content takes the place of its path, and so travels with the config."""
    schema = load_schema(config.data_schema)
    check_agrees(config, schema)
    settled: dict[str, object] = {"data_schema": schema.text(), "problem": schema.problem}
    if config.learning_rate == AUTO and config.optimizer == SGD and not config.task:
        batch = min(filter(None, [config.batch_size, config.local_samples]), default=0)
        rate = schema_rate(config.model, Curvature(*schema.curvature), batch)
        settled["learning_rate"] = auto_rate(rate, algorithm)
    return settled


def typical_rate(config: Config, data: Dataset) -> float:
    held = config.local_samples or math.ceil(len(data.train) / config.nodes)
    return rate_for(config.model, data, min(config.batch_size or held, held))


def highest_rate(
    config: Config, algorithm: Algorithm, data: Dataset, shards: Sequence[Indices]
) -> float:
    """Return the rate above which the node with the most extreme samples would diverge."""
    batch = config.batch_size
    if algorithm.pools_data:
        shards, batch = [np.concatenate(shards)], batch * len(shards)
    return stable_rate(config.model, data, shards, batch)
