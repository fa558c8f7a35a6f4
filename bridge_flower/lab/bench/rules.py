"""One node's screening, beside Flower's aggregators, ByzFL's and plain NumPy."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from flwr.server.strategy import aggregate as flower

from bridge_flower.common import ConfigError, Vector
from bridge_flower.lab.bench.timing import OURS, Contests, check_memory, race
from bridge_flower.rules import Bulyan, Krum, Median, Rule, TrimmedMean

_COPIES = 6
"""How many copies of the input the slower rivals hold at their peak."""
SIZES = ((25, 7850, 2), (25, 10**7, 2), (200, 10**5, 20), (1000, 10**5, 100))
"""Neighbours, parameters and b."""

Rivals = dict[str, Callable[[], object]]


def bench_rules(neighbours: int, parameters: int, b: int, repeats: int) -> Contests:
    """Only ours validates its input. The peers have no own vector, so they get one vector less."""
    own, *rows = random_vectors(neighbours, parameters, b)
    byzfl = _byzfl(rows, b)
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
        name = type(rule).__name__
        ours, numpys = partial(rule, own, rows), partial(plain, own, rows, b)
        np.testing.assert_allclose(ours(), numpys(), atol=1e-5)
        rivals: Rivals = {OURS: ours, "one read": partial(_read, rows), "Flower": flowers}
        yield name, race(rivals | byzfl.get(name, {}) | {"NumPy": numpys}, repeats)


def bench_sizes(repeats: int) -> Contests:
    for neighbours, parameters, b in SIZES:
        for name, costs in bench_rules(neighbours, parameters, b, repeats):
            yield f"{name}, {neighbours:,} × {parameters:,}, b={b}", costs


def random_vectors(neighbours: int, parameters: int, b: int) -> list[Vector]:
    if neighbours < (least := Bulyan(b).min_vectors):
        raise ConfigError(f"Flower's Bulyan with b={b} needs {least} neighbours; got {neighbours}.")
    check_memory(_COPIES * 4 * neighbours * parameters)
    rng = np.random.default_rng(0)
    return [rng.standard_normal(parameters, np.float32) for _ in range(neighbours + 1)]


def has_byzfl() -> bool:
    return find_spec("byzfl") is not None


def _byzfl(rows: list[Vector], b: int) -> dict[str, Rivals]:
    """It has no Bulyan. It is given its input stacked, which is its fastest."""
    if not has_byzfl():
        return {}
    import byzfl
    import torch

    stacked = np.stack(rows)
    rules = {"TrimmedMean": byzfl.TrMean(b), "Median": byzfl.Median(), "Krum": byzfl.Krum(b)}
    forms = {"ByzFL": stacked, "ByzFL, torch": torch.from_numpy(stacked)}
    return {
        name: {form: partial(rule, vectors) for form, vectors in forms.items()}
        for name, rule in rules.items()
    }


def _read(rows: list[Vector]) -> Any:
    """The fastest pass that NumPy has: it is ahead of a sum."""
    return [row.max() for row in rows]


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
