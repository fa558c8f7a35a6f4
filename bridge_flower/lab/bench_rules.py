"""One node's screening, beside Flower's aggregators and plain NumPy."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from flwr.server.strategy import aggregate as flower

from bridge_flower.common import ConfigError, Vector
from bridge_flower.lab.timing import OURS, Cost, check_memory, race
from bridge_flower.rules import Bulyan, Krum, Median, Rule, TrimmedMean

_COPIES = 5
"""How many copies of the input the slower rivals hold at their peak."""


def bench_rules(
    neighbours: int, parameters: int, b: int, repeats: int
) -> Iterator[tuple[str, dict[str, Cost]]]:
    """Yield each rule's name, and what each implementation costs.

    Only ours validates its input. Flower's have no own vector, so they get one vector less.
    """
    if neighbours < (least := Bulyan(b).min_vectors):
        raise ConfigError(f"Flower's Bulyan with b={b} needs {least} neighbours; got {neighbours}.")
    check_memory(_COPIES * 4 * neighbours * parameters)
    rng = np.random.default_rng(0)
    own, *rows = (rng.standard_normal(parameters, np.float32) for _ in range(neighbours + 1))
    results = [([row], 1) for row in rows]
    cut = (b + 0.5) / neighbours  # Flower rounds the count down
    contests: list[tuple[Rule, Callable[[], object], Callable[..., Vector]]] = [
        (TrimmedMean(b), lambda: flower.aggregate_trimmed_avg(results, cut), _trimmed_mean),
        (Median(b), lambda: flower.aggregate_median(results), _median),
        (Krum(b), lambda: flower.aggregate_krum(results, b, to_keep=0), _krum),
        (
            Bulyan(b),
            lambda: flower.aggregate_bulyan(list(results), b, flower.aggregate_krum, to_keep=0),
            _bulyan,
        ),
    ]
    for rule, flowers, plain in contests:
        ours, numpys = partial(rule, own, rows), partial(plain, own, rows, b)
        np.testing.assert_allclose(ours(), numpys(), atol=1e-5)
        yield type(rule).__name__, race({OURS: ours, "Flower": flowers, "NumPy": numpys}, repeats)


def _trimmed_mean(own: Vector, rows: list[Vector], b: int) -> Any:
    kept = np.sort(rows, axis=0)[b : len(rows) - b]
    return (kept.sum(axis=0) + own) / (len(kept) + 1)


def _median(own: Vector, rows: list[Vector], b: int) -> Any:
    return np.median([*rows, own], axis=0)


def _krum(own: Vector, rows: list[Vector], b: int) -> Vector:
    return _select(own, rows, b, 1)[0]


def _bulyan(own: Vector, rows: list[Vector], b: int) -> Any:
    return _trimmed_mean(own, _select(own, rows, b, len(rows) - 2 * b - 1), b)


def _select(own: Vector, rows: list[Vector], b: int, count: int) -> list[Vector]:
    vectors = np.array([*rows, own], np.float64)
    gram = vectors @ vectors.T
    distances = np.sqrt(np.abs(np.add.outer(gram.diagonal(), gram.diagonal()) - 2 * gram))
    pool, selected = list(range(len(rows))), []
    for _ in range(count):
        nearest = np.sort(distances[np.ix_(pool, [*pool, -1])], axis=1)
        scores = nearest[:, 1 : 1 + max(1, len(pool) - b - 2)].sum(axis=1)
        selected.append(rows[pool.pop(scores.argmin())])
    return selected
