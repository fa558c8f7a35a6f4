"""Each rule's plain definition, in float64, sharing no code with the package."""

import math

import numpy as np


def _middle(rows, trim):
    return np.sort(rows, axis=0)[trim : len(rows) - trim]


def _select(rows, others, b, count, power):
    """Pick `count` rows by Krum, one at a time. `others` are measured against, never picked."""
    pool, picked = list(range(len(rows))), []
    for _ in range(count):
        scores = []
        for i in pool:
            rest = [rows[j] for j in pool if j != i] + others
            squares = sorted(float(np.sum((rows[i] - row) ** 2)) for row in rest)
            nearest = squares[: max(1, len(pool) - b - 2)]
            scores.append(sum(nearest if power == 2 else map(math.sqrt, nearest)))
        picked.append(pool.pop(scores.index(min(scores))))
    return rows[picked]


def trimmed_mean(own, neighbours, b):
    return (_middle(neighbours, b).sum(axis=0) + own) / (len(neighbours) - 2 * b + 1)


def median(own, neighbours, b):
    return np.median([own, *neighbours], axis=0)


def krum(own, neighbours, b):
    return _select(neighbours, [own], b, 1, power=1)[0]


def bulyan(own, neighbours, b):
    count = len(neighbours) - (2 * b + 1)
    return trimmed_mean(own, _select(neighbours, [own], b, count, power=1), b)


def server_trimmed_mean(vectors, b):
    return _middle(vectors, b).mean(axis=0)


def server_median(vectors, b):
    return np.median(vectors, axis=0)


def server_krum(vectors, b):
    return _select(vectors, [], b, 1, power=2)[0]


def server_bulyan(vectors, b):
    """Of two values equally far from the median, the lower counts as the closer."""
    selected = np.sort(_select(vectors, [], b, len(vectors) - 2 * b, power=2), axis=0)
    gaps = np.abs(selected - np.median(selected, axis=0))
    closest = np.argsort(gaps, axis=0, kind="stable")[: len(vectors) - 4 * b]
    return np.take_along_axis(selected, closest, axis=0).mean(axis=0)


NODE = {
    "TrimmedMean": (trimmed_mean, lambda b: 2 * b + 1),
    "Median": (median, lambda b: 1),
    "Krum": (krum, lambda b: b + 3),
    "Bulyan": (bulyan, lambda b: max(4 * b, 3 * b + 2) + 1),
}
"""By class name: the definition at a node, and the fewest neighbours that it needs."""

SERVER = {
    "TrimmedMean": (server_trimmed_mean, lambda b: 2 * b + 1),
    "Median": (server_median, lambda b: 1),
    "Krum": (server_krum, lambda b: 2 * b + 3),
    "Bulyan": (server_bulyan, lambda b: 4 * b + 3),
}


def _valid(rows, b, least):
    """Drop the rows that are not finite, and lower b only as far as that makes necessary."""
    rows = np.asarray(rows, np.float64)
    rows = rows[np.isfinite(rows).all(axis=1)]
    while b >= 0 and len(rows) < least(b):
        b -= 1
    return rows, b


def screen(rule, own, neighbours):
    definition, least = NODE[type(rule).__name__]
    own = np.asarray(own, np.float64)
    rows, b = _valid(neighbours, rule.b, least)
    return definition(own, rows, b) if b >= 0 else own


def aggregate(rule, vectors):
    definition, least = SERVER[type(rule).__name__]
    return definition(*_valid(vectors, rule.b, least))
