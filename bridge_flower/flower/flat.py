"""A user's model as the one flat vector that a host steps."""

import numpy as np
from flwr.app import ArrayRecord

from bridge_flower.common import Vector
from bridge_flower.rules.containers import Parts
from bridge_flower.rules.ties import Ties


def flatten(model: Parts) -> Vector:
    """Return the floating-point arrays end to end, in float32 unless one of them is wider."""
    dtype = np.result_type(np.float32, *(layer.dtype for layer in model.layers))
    return np.concatenate([np.empty(0), *model.layers], axis=None, dtype=dtype)


def unflatten(vector: Vector, like: Parts, ties: Ties) -> ArrayRecord:
    """Return `like` with these values in its floating-point arrays."""
    ends = np.cumsum([layer.size for layer in like.layers])
    record: ArrayRecord = like.rebuild(np.split(vector, ends[:-1]), like.buffers, ties)
    return record
