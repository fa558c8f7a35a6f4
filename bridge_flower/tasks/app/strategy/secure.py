"""The sum that Flower's secure aggregation gives the strategy. Masks cancel, so none is made."""

from collections.abc import Collection
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Message
from flwr.server.workflow import SecAggPlusWorkflow

from bridge_flower.tasks.app.clients import FIRST_ID
from bridge_flower.tasks.app.strategy.legacy import reported

_MODEL = "fitres.parameters"


def fewest_to_sum(protocol: SecAggPlusWorkflow) -> int:
    """Flower abandons a round with a smaller sample. A threshold that is a float is a share."""
    threshold = protocol.reconstruction_threshold
    return max(2, threshold if isinstance(threshold, int) else 0)


def sum_up(
    protocol: SecAggPlusWorkflow, replies: list[Message], attackers: Collection[int]
) -> None:
    """Put the weighted mean, as the server decodes it, in the place of each reply's model.

    The clipping is done by each client, behind its mask, so an attacker leaves it out. Only the
    modulus bounds what it adds.
    """
    steps, bound = protocol.quantization_range, protocol.clipping_range
    step, total, sums = 2 * bound / steps, 0, dict[str, Any]()
    for reply in replies:
        weight = round(reported(reply.content)[0] / protocol.max_weight * steps)
        total += weight
        for key, array in reply.content.array_records[_MODEL].items():
            values = array.numpy().astype(np.float64) * (weight / steps)
            if reply.metadata.src_node_id - FIRST_ID not in attackers:
                values = np.clip(values, -bound, bound)
            rounded = np.floor((values + bound) / step + np.random.random(values.shape))
            sums[key] = (sums.get(key, 0) + rounded) % protocol.modulus_range
    scale = steps / (total % protocol.modulus_range)
    mean = {
        k: Array(np.asarray((v * step - len(replies) * bound) * scale)) for k, v in sums.items()
    }
    for reply in replies:
        reply.content[_MODEL] = ArrayRecord(mean)
