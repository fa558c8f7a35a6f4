"""What `robust` remembers of each sender, and the standing that follows from it.

An honest update points down its sender's loss. So its inner product with the model's move, summed
over the rounds, is how far that loss has fallen. We call that sum the sender's work. Honest nodes
start at the same loss and none can fall below zero, so their work is alike however unlike their
data is. A sender that drags the model its own way does far more, and one that holds it back does
far less.

With trusted samples, a sender's help is the sum of how much its updates lowered the loss on them.
Both sums are kept as differences from the median sender's.
"""

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.common.compiling import compiled
from bridge_flower.rules.kernels.weights import ranked

WORK_DECAY, HELP_DECAY = 0.995, 0.95
"""The weight of the past, in each round in which a sender is heard."""
WORK_DEVIATIONS, HELP_DEVIATIONS = 2.5, 1.5
"""A record within so many median deviations is usual."""
WORK_EDGES = 1.5
"""So is work within this multiple of the (b + 1)-th most extreme."""
AHEAD, BEHIND = 0.2, 1.0
"""So is work within these shares of the common progress. A node with a rare class falls behind,
and a discount would set it back further. One that is ahead loses nothing by it."""
STEEPNESS, LEAST_STANDING = 6, 1e-9
"""Beyond what is usual, the standing falls with this power."""
MOST_EDGES, MOST_DEVIATIONS = 4.0, 5.0
"""The most that one round counts: as an offset for the work, and as a slope for the help."""

WORK, PROGRESS, HELP = range(3)
"""The rows of a record, which has a column for each sender. Progress is the mean's own work."""


@compiled
def standing_of(record: Vector, b: int) -> Vector:
    """Return a weight of at most 1 for each sender. At most b of them are below 1."""
    work, help, last = record[WORK], record[HELP], record.shape[1] - 1
    progress, usual = _median(record[PROGRESS]), WORK_DEVIATIONS * _median(np.abs(work))
    ahead = max(usual, WORK_EDGES * ranked(work, last - b), AHEAD * progress)
    behind = max(usual, -WORK_EDGES * ranked(work, b), BEHIND * progress)
    harmful = max(HELP_DEVIATIONS * _median(np.abs(help)), -ranked(help, b))
    standing = np.empty(len(work))
    for row in range(len(work)):
        excess = max(_over(work[row], ahead), _over(-work[row], behind), _over(-help[row], harmful))
        standing[row] = max(excess**-STEEPNESS, LEAST_STANDING)
    least = ranked(standing, b)
    for row in range(len(work)):
        standing[row] = min(standing[row] / least, 1.0)
    return standing


@compiled
def add_work(
    record: Vector,
    standing: Vector,
    weights: Vector,
    from_mean: Vector,
    from_origin: Vector,
    b: int,
) -> None:
    """Add a round whose model moved from the origin to the weighted mean.

    The last three arrays may go on past the senders, with a node's own vector.
    """
    squared_move = 0.0
    for row in range(len(weights)):
        if weights[row]:
            squared_move += weights[row] * (from_origin[row] ** 2 - from_mean[row] ** 2)
    move = np.sqrt(max(squared_move / weights.sum(), 0.0))
    edge = ranked(from_mean, len(from_mean) - b - 1)
    # One leap, as when a node joins, must not outweigh all the rounds after it.
    counted, work = min(move, edge), np.zeros(record.shape[1])
    for row in range(len(work)):
        length = from_mean[row]
        if length and move and weights[row]:
            cosine = (from_origin[row] ** 2 - length**2 - move**2) / (2 * length * move)
            work[row] = min(max(cosine, -1.0), 1.0) * min(length, MOST_EDGES * edge) * counted
    middle = _median(work)
    for row in range(len(work)):
        done = work[row] - middle
        # Or a sender could clear its record in rounds in which it has no weight.
        if done * record[WORK, row] < 0:
            done *= standing[row]
        record[WORK, row] = WORK_DECAY * record[WORK, row] + done
        record[PROGRESS, row] = WORK_DECAY * record[PROGRESS, row] + counted**2
    _centre(record[WORK])


@compiled
def add_help(record: Vector, rises: Vector) -> None:
    """Add a round in which each sender's update raised the trusted loss by so much."""
    middle = _median(rises)
    deviation = _median(np.abs(rises - middle))
    for row in range(len(rises)):
        help = (middle - rises[row]) / deviation if deviation else 0.0
        record[HELP, row] *= HELP_DECAY
        record[HELP, row] += min(max(help, -MOST_DEVIATIONS), MOST_DEVIATIONS)
    _centre(record[HELP])


@compiled
def _over(value: float, usual: float) -> float:
    return value / usual if value > usual else 1.0


@compiled
def _median(values: Vector) -> float:
    return (ranked(values, (len(values) - 1) // 2) + ranked(values, len(values) // 2)) / 2


@compiled
def _centre(values: Vector) -> None:
    """So a sender that is new starts at the median."""
    middle = _median(values)
    for row in range(len(values)):
        values[row] -= middle
