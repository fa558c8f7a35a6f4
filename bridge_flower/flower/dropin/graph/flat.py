"""A user's model as the one flat vector that a host steps."""

from collections.abc import Hashable, Sequence

import numpy as np
from flwr.app import ArrayRecord

from bridge_flower.common import Vector
from bridge_flower.rules.models.parts import Parts
from bridge_flower.rules.models.ties import Ties, common_ties


def flatten(model: Parts) -> Vector:
    """Return the floating-point arrays end to end, in float32 unless one of them is wider."""
    dtype = np.result_type(np.float32, *(layer.dtype for layer in model.layers))
    return np.concatenate([np.empty(0), *model.layers], axis=None, dtype=dtype)


def agreed_ties(own: Parts, neighbours: Sequence[Vector]) -> Ties:
    """Return the arrays that are equal in a node's own model, and in most of its neighbourhood."""
    sizes = {key: values.size for key, values in own.arrays.items() if values.dtype.kind == "f"}
    ends = dict(zip(sizes, np.cumsum(list(sizes.values())).tolist(), strict=True))

    def part(vector: Vector, key: Hashable) -> Vector:
        return vector[ends[key] - sizes[key] : ends[key]]

    return {
        key: first
        for key, first in common_ties([own]).items()
        if 2 * sum(np.array_equal(part(w, key), part(w, first)) for w in neighbours)
        >= len(neighbours)
    }


def unflatten(vector: Vector, like: Parts, ties: Ties) -> ArrayRecord:
    """Return `like` with these values in its floating-point arrays."""
    ends = np.cumsum([layer.size for layer in like.layers])
    record: ArrayRecord = like.rebuild(np.split(vector, ends[:-1]), like.buffers, ties)
    return record
