from dataclasses import dataclass

import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.rules.krum import Krum
from bridge_flower.rules.stacks.stack import Layers, Stack


@dataclass(frozen=True)
class MultiKrum(Krum):
    """The mean of the n − b neighbours that `Krum` scores best.

    Each of the n neighbours is scored once, and the node's own vector is not part of the mean:

        y = (the sum of the n − b vectors with the lowest scores) / (n − b)

    As in `Krum`, a server scores by squared distances.

    Args:
        b: The number of Byzantine neighbours to tolerate. A node needs b + 3 neighbours, and a
            server needs 2b + 3 vectors.

    Examples:
        >>> import numpy as np
        >>> MultiKrum(b=1)(np.array([0.0]), np.array([[1e30], [1.0], [3.0], [8.0]]))
        array([4.])
    """

    _validates = True

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        distances = np.sqrt((neighbours + own).squared_distances())
        return neighbours.take(_best(distances[:-1], b)).mean()

    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        return vectors.take(_best(vectors.squared_distances(), b)).mean()


def _best(distances: Vector, b: int) -> Indices:
    """Given a row for each candidate, which holds its distance of 0 from itself."""
    count = len(distances)
    scores = np.sort(distances, axis=1)[:, : count - b - 1].sum(axis=1)
    best: Indices = scores.argsort(kind="stable")[: count - b]
    return best
