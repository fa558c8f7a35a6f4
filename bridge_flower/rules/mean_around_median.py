from dataclasses import dataclass

from bridge_flower.rules.base import Pooled
from bridge_flower.rules.stacks.stack import Layers, Stack


@dataclass(frozen=True)
class MeanAroundMedian(Pooled):
    """In each coordinate, the mean of all the values but the b farthest from their median.

    This is MeaMed, of Xie, Koyejo and Gupta. Of m values in all, with the node's own among them:

        y = the mean of the m − b values nearest to the median

    The node's own value may be left out like any other. A tie keeps the lower value.

    Args:
        b: The number of Byzantine neighbours to tolerate. A node needs max(1, 2b) neighbours, and a
            server needs 2b + 1 vectors.

    Examples:
        >>> import numpy as np
        >>> MeanAroundMedian(b=1)(np.array([0.0]), np.array([[1.0], [5.0], [1e30]]))
        array([2.])
    """

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        return vectors.mean_near_median(len(vectors) - b)
