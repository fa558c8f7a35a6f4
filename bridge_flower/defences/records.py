"""What `robust` remembers of each sender, and the standing that follows from it.

An honest update points down its sender's loss. So its inner product with the model's move, summed
over the rounds, is how far that loss has fallen. We call that sum the sender's work. Honest nodes
start at the same loss and none can fall below zero, so their work is alike however unlike their
data is. A sender that drags the model its own way does far more, and one that holds it back does
far less.

Work is kept twice: along each round's move, and along the running mean of the moves. An attacker
that makes the model swing can balance the one, but then shows in the other. Both are kept as
differences from the median sender's.

With trusted samples, a sender's trust falls while its updates raise the loss on them clearly more
than the median update does, and comes back while they do not. That also evens out the classes,
since the nodes of a class that the model overrates are among those that lose.
"""

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.common.compiling import compiled
from bridge_flower.rules.kernels.weights import ordered, ranked

WORK_DECAY, TRUST_DECAY = 0.995, 0.98
"""The weight of the past, in each round in which a sender is heard."""
WORK_DEVIATIONS = 2.0
"""Work within so many median deviations is usual."""
AHEAD_EDGES, BEHIND_EDGES = 1.3, 2.0
"""So is work within these multiples of the (b + 1)-th most extreme, on each side."""
AHEAD_SHARE, BEHIND_SHARE, TREND_BEHIND_SHARE = 0.2, 0.8, 2.0
"""So is work within these shares of the progress. A node with a rare or hard class falls behind at
first, and a discount would set it back further. One that is ahead loses nothing by it."""
LEAST_PROGRESS = 0.4
"""The share of its peak that the progress counts as at least. Once a model has converged, the work
is noise, and judging by it would starve the nodes whose updates are longest."""
STEEPNESS, LEAST_STANDING = 6, 1e-9
"""Beyond what is usual, the standing falls with this power."""
TRUST_RATE, SLACK, MOST_DEVIATIONS, LEAST_TRUST = 0.3, 0.5, 3.0, -5.0
"""Trust is the logarithm of a weight. In a round it moves at this rate for each median deviation of
the loss, of which a slack is forgiven and only so many count."""

WORK, TREND_WORK, TRUST, ROWS = 0, 3, 6, 7
"""Rows of a record, which has a column for each sender. After each kind of work come the progress
in the sender's rounds, which is the like sum of the squared moves, and its peak."""


@compiled
def standing_of(record: Vector, b: int) -> Vector:
    """Return a weight of at most 1 for each sender. Their work lowers at most b of them."""
    standing: Vector = np.exp(record[TRUST])
    known = np.flatnonzero(record[WORK + 1])
    if len(known) <= 2 * b:  # as in a sample of mostly new clients, nobody says what is usual
        return standing
    by_work = np.ones(len(known))
    for kind, share in ((WORK, BEHIND_SHARE), (TREND_WORK, TREND_BEHIND_SHARE)):
        work, peak = record[kind][known], _median(record[kind + 2][known])
        progress = max(_median(record[kind + 1][known]), LEAST_PROGRESS * peak)
        usual, last = WORK_DEVIATIONS * _median(np.abs(work)), len(known) - 1
        ahead = max(usual, AHEAD_EDGES * ranked(work, last - b), AHEAD_SHARE * progress)
        behind = max(usual, -BEHIND_EDGES * ranked(work, b), share * progress)
        for row in range(len(known)):
            excess = max(_over(work[row], ahead), _over(-work[row], behind))
            by_work[row] = min(by_work[row], max(excess**-STEEPNESS, LEAST_STANDING))
    least = ranked(by_work, b)
    for row in range(len(known)):
        standing[known[row]] *= min(by_work[row] / least, 1.0)
    return standing


@compiled
def add_work(
    record: Vector,
    standing: Vector,
    factors: Vector,
    weights: Vector,
    from_mean: Vector,
    from_start: Vector,
    share: float,
) -> None:
    """Add to three rows a move of this `share` of the way from a start to the weighted mean.

    The distances of the vectors from both give every inner product. The arrays of the `Weighing`
    may go on past the senders, with a node's own vector.
    """
    square = 0.0
    for row in range(len(weights)):
        if weights[row]:
            square += weights[row] * (from_start[row] ** 2 - from_mean[row] ** 2)
    way = np.sqrt(max(square / weights.sum(), 0.0))
    # One leap, as when a node joins, must not outweigh all the rounds after it.
    move = min(share * way, ranked(from_mean, len(from_mean) // 2))
    work = np.zeros(record.shape[1])
    for row in range(len(work)):
        length = from_mean[row]
        if length and move and weights[row]:
            cosine = (from_start[row] ** 2 - length**2 - way**2) / (2 * length * way)
            work[row] = min(max(cosine, -1.0), 1.0) * factors[row] * length * move
    middle = _median(work)
    for row in range(len(work)):
        done = work[row] - middle
        # Losing ground counts for less while a sender is discounted. Otherwise one that is ahead
        # could clear its record at no cost, and one that is behind could never come back.
        if done < 0:
            done *= standing[row] if record[0, row] > 0 else np.sqrt(standing[row])
        record[0, row] = WORK_DECAY * record[0, row] + done
        record[1, row] = WORK_DECAY * record[1, row] + move**2
        record[2, row] = max(record[2, row], record[1, row])
    middle = _median(record[0])  # so a sender that is new starts at the median
    for row in range(len(work)):
        record[0, row] -= middle


@compiled
def add_trust(record: Vector, rises: Vector) -> None:
    """Add a round in which each sender's update raised the trusted loss by so much."""
    middle = _median(rises)
    deviation = _median(np.abs(rises - middle))
    for row in range(len(rises)):
        better = (middle - rises[row]) / deviation if deviation else 0.0
        change = TRUST_RATE * (min(max(better, -MOST_DEVIATIONS), MOST_DEVIATIONS) + SLACK)
        record[TRUST, row] = min(max(TRUST_DECAY * record[TRUST, row] + change, LEAST_TRUST), 0.0)


@compiled
def _over(value: float, usual: float) -> float:
    return value / usual if value > usual else 1.0


@compiled
def _median(values: Vector) -> float:
    ranking = ordered(values)
    return float(ranking[(len(values) - 1) // 2] + ranking[len(values) // 2]) / 2
