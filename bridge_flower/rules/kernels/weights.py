"""The weights that `Robust` gives, from the squared distances between the vectors.

Compiled, since on so few numbers NumPy's calls would be the cost. It is all plain loops, which
compile several times as fast as array expressions.
"""

import math

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.common.compiling import compiled, compiled_sum

RADIUS = 0.8
"""No vector counts for a longer offset than this share of the spread."""
GROWTH = 1.5
"""The most that one round can multiply the spread by."""
FADE_EDGES, DROP_EDGES = 4.0, 100.0
"""Beyond the first, a weight also falls with the cube of the distance. Beyond the second, it would
be under 10⁻⁶, and is 0."""
MOST_VARIANCE = 1.5
"""The filter leaves this sum of squared offsets along any direction, in squared spreads."""

_CENTRINGS, _FILTERINGS, _ITERATIONS, _MOST_COUNTED = 3, 12, 8, 128
_SPENT = 0.05
"""A vector with less weight no longer sets the filter's pace."""


@compiled
def ordered(values: Vector) -> Vector:
    """As `np.sort`. For a few values, counting the lesser ones is faster, as it has no branch."""
    if len(values) > _MOST_COUNTED:
        return np.sort(values)
    result = np.full(len(values), np.nan)
    for value in values:
        place = 0
        for k in range(len(values)):
            place += values[k] < value
        while result[place] == value:
            place += 1
        if not math.isnan(value):
            result[place] = value
    return result


@compiled
def ranked(values: Vector, rank: int) -> float:
    """Return the value that has `rank` others below it."""
    return float(ordered(values)[rank])


@compiled
def distances_from_mean(squares: Vector, weights: Vector) -> Vector:
    means, total = _product(squares, weights), weights.sum()
    half = _dot(means, weights) / (2 * total * total)
    for row in range(len(means)):
        means[row] = math.sqrt(max(means[row] / total - half, 0.0))
    return means


@compiled
def clipping(
    squares: Vector, standing: Vector, b: int, widest: float
) -> tuple[Vector, Vector, float]:
    """Return each vector's clipping factor and distance from the centre, and the spread.

    The spread is the median distance, or else the `widest` of earlier rounds. The edge is the
    (b + 1)-th largest distance, which b attackers cannot raise above the honest ones.
    """
    count = len(squares)
    weights, factors, middles = np.zeros(count), np.empty(count), np.empty(count)
    for row in range(count):
        middles[row] = ordered(squares[row])[: count // 2 + 1].sum()
    # The first centre is amid most of the vectors, even if more than b lie.
    distances = np.sqrt(squares[np.argmin(middles)])
    for centring in range(_CENTRINGS):
        if centring:
            distances = distances_from_mean(squares, weights)
        ranking = ordered(distances)
        spread, edge = ranking[count // 2], ranking[count - b - 1]
        if widest:
            spread = min(max(spread, widest), GROWTH * widest)
        radius = min(edge, RADIUS * spread)
        for row in range(count):
            distance = distances[row]
            factors[row] = 1.0 if distance <= radius else radius / distance
            if distance > FADE_EDGES * edge:
                factors[row] *= (FADE_EDGES * edge / distance) ** 3
            if distance > DROP_EDGES * edge:
                factors[row] = 0.0
            weights[row] = standing[row] * factors[row]
    return factors, distances, spread


@compiled
def excesses(peaks: Vector, b: int, slack: float) -> Vector:
    """Return by what factor each vector's peak exceeds the usual one, in its worst array."""
    worst = np.ones(peaks.shape[1])
    for array in peaks:
        # Below 1, no column of the array stands out.
        edge = max(ranked(array, len(array) - b - 1), 1.0) * slack
        for row in range(len(array)):
            worst[row] = max(worst[row], array[row] / edge)
    return worst


@compiled
def filtered(
    squares: Vector, distances: Vector, factors: Vector, standing: Vector, b: int, spread: float
) -> Vector:
    """Lower the `standing` of those that lie along the direction of the greatest variance.

    It ends when the variance is small enough, or when the vectors have lost b in all.
    """
    count, weights = len(squares), standing.copy()
    gram = np.zeros((count, count))
    for i in range(count):
        for j in range(count):
            if factors[i] and factors[j] and spread:
                product = (distances[i] ** 2 + distances[j] ** 2 - squares[i, j]) / 2
                gram[i, j] = product * (factors[i] / spread) * (factors[j] / spread)
    for _ in range(_FILTERINGS):
        left = weights.sum() - (count - b)
        if left < 1e-3:
            break
        along, variance = _widest_direction(gram, weights)
        if not variance > 1.01 * MOST_VARIANCE:
            break
        most = 0.0
        for row in range(count):
            along[row] *= along[row]
            most = max(most, along[row] * (weights[row] > _SPENT))
        for row in range(count):
            along[row] = along[row] / most if along[row] < most else 1.0
        pace = min(0.5, left / _dot(weights, along), 1.5 * (1 - MOST_VARIANCE / variance))
        for row in range(count):
            weights[row] *= 1 - pace * along[row]
    return weights


@compiled
def _widest_direction(gram: Vector, weights: Vector) -> tuple[Vector, float]:
    """Return a multiple of each offset along it, and their weighted sum of squares."""
    # The power method starts from the offset that overlaps most with the others.
    overlaps = np.empty(len(gram))
    for row in range(len(gram)):
        overlaps[row] = weights[row] * _dot(gram[row] * gram[row], weights)
    along, variance = gram[np.argmax(overlaps)].copy(), 0.0
    for _ in range(_ITERATIONS):
        weighted = weights * along
        square = _dot(weighted, along)
        if not square > 0:
            break
        product, scale = _product(gram, weighted), 1 / math.sqrt(square)
        variance = _dot(weighted, product) / square
        for row in range(len(gram)):
            along[row] = scale * product[row]
    return along, variance


@compiled
def _product(matrix: Vector, vector: Vector) -> Vector:
    product = np.empty(len(matrix))
    for row in range(len(matrix)):
        product[row] = _dot(matrix[row], vector)
    return product


@compiled_sum
def _dot(one: Vector, other: Vector) -> float:
    """Not by BLAS, whose last bits depend on its threads."""
    total = 0.0
    for k in range(len(one)):
        total += one[k] * other[k]
    return total
