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


def _norms(rows):
    return np.sqrt(np.sum(rows**2, axis=1))


def _clipped(differences, radius):
    pairs = zip(differences, _norms(differences), strict=True)
    return np.array([z if norm <= radius else z * radius / norm for z, norm in pairs])


def _nearest(rows, point, count):
    return rows[np.argsort(_norms(rows - point), kind="stable")[:count]]


def _best_scoring(rows, others, b, power):
    def score(i):
        squares = np.sum((np.array([*np.delete(rows, i, axis=0), *others]) - rows[i]) ** 2, axis=1)
        return math.fsum(np.sort(squares)[: len(rows) - b - 2] ** (power / 2))

    return rows[sorted(range(len(rows)), key=score)[: len(rows) - b]].mean(axis=0)


def _scissor(rows, kept, b):
    for _ in range(b):
        pool = np.array([*rows, *kept])
        # Scaled by the count, so that a tie of whole numbers stays a tie.
        rows = np.delete(rows, _norms(len(pool) * rows - pool.sum(axis=0)).argmax(), axis=0)
    return np.mean([*rows, *kept], axis=0)


def clipped_gossip(own, neighbours, b, radius):
    differences, n = neighbours - own, len(neighbours)
    if not radius:  # the weights are equal, and so cancel
        radius = math.sqrt(np.sum(np.sort(_norms(differences))[: n - b] ** 2) / b) if b else np.inf
    return own + _clipped(differences, radius).sum(axis=0) / (n + 1)


def cs_plus(own, neighbours, b):
    differences = neighbours - own
    radius = np.sort(_norms(differences))[-2 * b] if b else np.inf
    return own + _clipped(differences, radius).sum(axis=0) / (len(neighbours) + 1)


def centered_clipping(own, neighbours, b, radius, iterations):
    centre = own
    for _ in range(iterations):
        differences = np.array([own, *neighbours]) - centre
        clipped = _clipped(differences, radius or np.sort(_norms(differences))[-b - 1])
        centre = centre + clipped.mean(axis=0)
    return centre


def nna(own, neighbours, b):
    return np.mean([own, *_nearest(neighbours, own, len(neighbours) - b)], axis=0)


def ios(own, neighbours, b):
    return _scissor(neighbours, [own], b)


def multi_krum(own, neighbours, b):
    return _best_scoring(neighbours, [own], b, power=1)


def geometric_median(own, neighbours, b, **options):
    return server_geometric_median(np.array([own, *neighbours]), b, **options)


def _capped(limit, sizes):
    """Return the factors that bring each size down to a limit."""
    return np.array([limit / size if size > limit else 1 for size in sizes])


def robust(own, neighbours, b, shapes=None):
    return server_robust(np.array([*neighbours, own]), b, shapes)


def server_robust(rows, b, shapes=None):
    """One round of docs/robust.md with no memory, on the vectors and not on their distances."""
    count = len(rows)
    apart = np.sort([_norms(rows - row) ** 2 for row in rows])
    centre = rows[apart[:, : count // 2 + 1].sum(axis=1).argmin()]
    for _ in range(3):
        offsets = rows - centre
        lengths = _norms(offsets)
        spread, edge = np.sort(lengths)[[count // 2, -b - 1]]
        factors = _capped(min(edge, 0.8 * spread), lengths) * _capped(4 * edge, lengths) ** 3
        factors[lengths > 100 * edge] = 0
        centre = np.average(rows, axis=0, weights=factors)
    if not spread:
        return centre

    shapes = shapes or [centre.shape]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    arrays = np.split((rows - _middle(rows, b).mean(axis=0)) / spread, ends[:-1], axis=1)
    for shape, z in zip(shapes, arrays, strict=True):
        columns = (z.reshape(count, shape[0], -1) ** 2).sum(axis=1)
        scales = np.sort(columns, axis=0)[-b - 1] + 0.01 * shape[0] / ends[-1]
        peaks = ((columns / scales) ** 2).sum(axis=1) ** 0.25
        factors = np.minimum(factors, _capped(2 * max(np.sort(peaks)[-b - 1], 1), peaks))

    clipped, weights = offsets * factors[:, None] / spread, np.ones(count)
    for _ in range(12):
        direction = clipped[(weights * ((clipped @ clipped.T) ** 2 @ weights)).argmax()]
        for _ in range(7):
            direction = (weights * (clipped @ direction)) @ clipped
            direction /= np.linalg.norm(direction)
        # The package takes the variance between the last two steps of this power method.
        pushed = (weights * (clipped @ direction)) @ clipped
        left, variance = weights.sum() - (count - b), pushed @ pushed / (pushed @ direction)
        along = (clipped @ pushed) ** 2
        if left < 1e-3 or variance <= 1.01 * 1.5:
            break
        along = np.minimum(along / along[weights > 0.05].max(), 1)
        weights *= 1 - along * min(0.5, left / (weights @ along), 1.5 * (1 - 1.5 / variance))
    return np.average(rows, axis=0, weights=weights * factors)


def server_ios(vectors, b):
    return _scissor(vectors, [], b)


def server_multi_krum(vectors, b):
    return _best_scoring(vectors, [], b, power=2)


def server_geometric_median(vectors, b, iterations, smoothing):
    point = np.median(vectors, axis=0)
    for _ in range(iterations):
        point = np.average(vectors, 0, 1 / np.maximum(_norms(vectors - point), smoothing))
    return point


def server_mean_around_median(vectors, b):
    columns = [sorted(sorted(c), key=lambda v: abs(v - np.median(c))) for c in vectors.T]
    return np.array(columns)[:, : len(vectors) - b].mean(axis=1)


def server_caf(vectors, b):
    """On the covariance matrix itself, of d × d."""
    weights, tried = np.ones(len(vectors)), [(np.inf, vectors.mean(axis=0))]
    floor = len(vectors) - 2 * b
    while weights.sum() > floor:
        vectors, weights = vectors[weights > 0], weights[weights > 0]
        if (vectors == vectors[0]).all():
            return vectors[0]
        mean = np.average(vectors, 0, weights)
        offsets = vectors - mean
        values, axes = np.linalg.eigh(offsets.T * weights @ offsets / weights.sum())
        tried.append((values[-1], mean))
        scores = (offsets @ axes[:, -1]) ** 2
        weights = weights * (1 - scores / scores.max()) * (scores < (1 - 1e-5) * scores.max())
    return min(tried, key=lambda pair: pair[0])[1]


def _among_the_others(definition):
    """A node treats its own vector as one more."""
    return lambda own, neighbours, b: definition(np.array([*neighbours, own]), b)


def _about_the_median(definition):
    """A server has no vector of its own, and trusts the coordinate-wise median instead."""
    return lambda vectors, b, **options: definition(np.median(vectors, 0), vectors, b, **options)


def _mixed(rows, b):
    return np.array([_nearest(rows, row, len(rows) - b).mean(axis=0) for row in rows])


def _arc(rows, centre, b):
    norms = _norms(rows - centre)
    radius = sorted(norms)[-1 - math.floor(2 * b * (len(rows) - b) / len(rows))]
    return np.where(norms[:, None] > radius, centre + _clipped(rows - centre, radius), rows)


def _buckets(rows, size, seed):
    rows = rows[np.random.default_rng(seed).permutation(len(rows))]
    return np.array([rows[at : at + size].mean(axis=0) for at in range(0, len(rows), size)])


NODE = {
    "TrimmedMean": (trimmed_mean, lambda b: 2 * b + 1),
    "Median": (median, lambda b: 1),
    "Krum": (krum, lambda b: b + 3),
    "Bulyan": (bulyan, lambda b: max(4 * b, 3 * b + 2) + 1),
    "ClippedGossip": (clipped_gossip, lambda b: b + 1),
    "CSPlus": (cs_plus, lambda b: max(1, 2 * b)),
    "CenteredClipping": (centered_clipping, lambda b: b + 1),
    "NNA": (nna, lambda b: b + 1),
    "IOS": (ios, lambda b: max(1, 2 * b)),
    "MultiKrum": (multi_krum, lambda b: b + 3),
    "GeometricMedian": (geometric_median, lambda b: max(1, 2 * b)),
    "CAF": (_among_the_others(server_caf), lambda b: max(1, 2 * b)),
    "MeanAroundMedian": (_among_the_others(server_mean_around_median), lambda b: max(1, 2 * b)),
    "Robust": (robust, lambda b: 2 * b + 1),
}
"""By class name: the definition at a node, and the fewest neighbours that it needs."""

SERVER = {
    "TrimmedMean": (server_trimmed_mean, lambda b: 2 * b + 1),
    "Median": (server_median, lambda b: 1),
    "Krum": (server_krum, lambda b: 2 * b + 3),
    "Bulyan": (server_bulyan, lambda b: 4 * b + 3),
    "ClippedGossip": (_about_the_median(clipped_gossip), lambda b: 2 * b + 1),
    "CSPlus": (_about_the_median(cs_plus), lambda b: 2 * b + 1),
    "CenteredClipping": (_about_the_median(centered_clipping), lambda b: 2 * b + 1),
    "NNA": (_about_the_median(nna), lambda b: 2 * b + 1),
    "IOS": (server_ios, lambda b: 2 * b + 1),
    "MultiKrum": (server_multi_krum, lambda b: 2 * b + 3),
    "GeometricMedian": (server_geometric_median, lambda b: 2 * b + 1),
    "CAF": (server_caf, lambda b: 2 * b + 1),
    "MeanAroundMedian": (server_mean_around_median, lambda b: 2 * b + 1),
    "Robust": (server_robust, lambda b: 2 * b + 1),
}


def least(rule, form, b):
    """Return the fewest rows that the "node" or the "server" form needs."""
    name = type(rule).__name__
    if name not in ("ARC", "NNM", "Bucketing"):
        return (NODE if form == "node" else SERVER)[name][1](b)
    groups = max(2 * b + (form == "server"), least(rule.rule, form, b))
    return rule.size * (groups - 1) + 1 if name == "Bucketing" else groups


def _defined(rule, own, rows, b):
    """`own` is a list of the node's own vector, which is empty at a server."""
    name = type(rule).__name__
    if name == "NNM":
        mixed = _mixed(np.array([*rows, *own]), b)
        return _defined(rule.rule, list(mixed[len(rows) :]), mixed[: len(rows)], b)
    if name == "ARC":
        centre = 0 if rule.from_zero else own[0] if own else np.median(rows, axis=0)
        clipped = _arc(np.array([*rows, *own]), centre, b)
        return _defined(rule.rule, list(clipped[len(rows) :]), clipped[: len(rows)], b)
    if name == "Bucketing":
        return _defined(rule.rule, own, _buckets(rows, rule.size, rule.seed), b)
    return (NODE if own else SERVER)[name][0](*own, rows, **vars(rule) | {"b": b})


def _valid(rule, form, rows):
    """Drop the rows that are not finite, and lower b only as far as that makes necessary."""
    rows, b = np.asarray(rows, np.float64), rule.b
    rows = rows[np.isfinite(rows).all(axis=1)]
    while b >= 0 and len(rows) < least(rule, form, b):
        b -= 1
    return rows, b


def screen(rule, own, neighbours):
    own = np.asarray(own, np.float64)
    rows, b = _valid(rule, "node", neighbours)
    return _defined(rule, [own], rows, b) if b >= 0 else own


def aggregate(rule, vectors):
    return _defined(rule, [], *_valid(rule, "server", vectors))
