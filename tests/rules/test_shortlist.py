"""Krum on many vectors: its bounds hold, and its pick is that of all the exact distances."""

import numpy as np
import pytest
from rule_cases import apply, both_dtypes, both_forms, spy
from scipy.spatial.distance import cdist

from bridge_flower.common import threads
from bridge_flower.rules import Krum
from bridge_flower.rules.kernels import gram, pairs
from bridge_flower.rules.stacks import array_stack
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.rules.stacks.calls import pieces
from bridge_flower.rules.stacks.shortlist import distance_bounds

COUNT, SIZE, B = 141, 1301, 20
SPOILERS = {
    "spread": lambda rows, rng: rows,
    "near consensus": lambda rows, rng: 1000 + rows / 1000,
    "huge liars": lambda rows, rng: rows * np.where(np.arange(COUNT) % 8, 1, 1e30)[:, None],
    "the largest floats": lambda rows, rng: np.vstack([3e38 * np.sign(rows[:B]), rows[B:]]),
    "a lying centre": lambda rows, rng: rows + 1e6 * (np.arange(COUNT) * 2 % 35 < 2)[:, None],
    "copies of the mean": lambda rows, rng: np.vstack([rows[B:], [rows.mean(axis=0)] * B]),
    "all the same": lambda rows, rng: rows[[0] * COUNT],
    "tiny": lambda rows, rng: rows * 1e-22,
    "all scales": lambda rows, rng: rows * 10.0 ** rng.integers(-30, 30, (COUNT, 1)),
    "one large weight": lambda rows, rng: rows * np.where(np.arange(SIZE) % 500, 1, 1e5),
    "ties": lambda rows, rng: np.sign(rows),
}
every_spoiler = pytest.mark.parametrize("spoiler", SPOILERS)


def vectors(spoiler="spread", dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    return SPOILERS[spoiler](rng.standard_normal((COUNT, SIZE)), rng).astype(dtype)


def assert_bounded(layers, centre):
    least, most = distance_bounds([*pieces(stack_of(layers)._addresses, centre)])
    rows = np.array([np.concatenate(vector) for vector in layers], float)
    exact = cdist(rows, rows, "sqeuclidean")
    assert (least <= exact).all()
    assert (exact <= most).all()
    return least, exact, most


@every_spoiler
@both_dtypes
def test_the_bounds_hold(spoiler, dtype):
    rows = vectors(spoiler, dtype)
    assert_bounded(
        [[row[:700], row[700:701], row[701:]] for row in rows], np.split(rows[3], [700, 701])
    )


def test_the_bounds_hold_and_are_nearly_met_when_every_value_rounds_the_same_way():
    row = np.full(gram.BLOCK, 1412.49)
    row[0] = np.sqrt(gram._LENGTH**2 - np.square(row[1:]).sum())
    rows = np.array([row, -row], np.float32)
    least, exact, most = assert_bounded([[each] for each in rows], [0 * rows[0]])
    assert most[0, 1] - exact[0, 1] < 0.2 * (most[0, 1] - least[0, 1])


@every_spoiler
@both_forms
@both_dtypes
def test_the_pick_is_that_of_all_the_distances(monkeypatch, spoiler, form, dtype):
    cases = [vectors(spoiler, dtype, seed) for seed in range(3)]
    shortlists = spy(monkeypatch, array_stack, "shortlist")
    picks = [apply(Krum(B), form, rows[0], rows[1:]) for rows in cases]
    monkeypatch.setattr(array_stack, "LEAST_VECTORS", 10**6)
    np.testing.assert_array_equal(picks, [apply(Krum(B), form, r[0], r[1:]) for r in cases])
    assert len(shortlists) == len(cases)


@both_forms
@pytest.mark.parametrize("seed", range(5))
def test_candidates_closer_than_the_bounds_are_told_apart(form, seed):
    rows = vectors(seed=seed)
    rows[5:50:5] = rows[5:50:5] / 1000 + rows[1] / 2
    judged = rows[1:] if form == "server" else rows[[*range(1, COUNT), 0]]
    distances = cdist(rows[1:], judged, "sqeuclidean" if form == "server" else "euclidean")
    scores = np.sort(distances)[:, 1 : COUNT - 1 - B - 1].sum(axis=1)
    assert np.sort(scores)[1] / scores.min() - 1 < gram.ROUNDING / 2
    np.testing.assert_array_equal(
        apply(Krum(B), form, rows[0], rows[1:]), rows[1 + scores.argmin()]
    )


@pytest.mark.parametrize(
    "spoiler", ["spread", "near consensus", "huge liars", "copies of the mean"]
)
def test_most_distances_are_never_measured(monkeypatch, spoiler):
    calls = spy(monkeypatch, pairs, "strip_distances")
    Krum(B).aggregate(vectors(spoiler))
    measured = sum(len(strips) for strips, *_ in calls) * pairs.LONG * pairs.SHORT
    assert measured < COUNT**2 / 6


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e200])
def test_one_bad_or_vast_value_spoils_nothing(value):
    rows = vectors(dtype=float)
    best = np.flatnonzero((rows == Krum(B).aggregate(rows)).all(axis=1))[0]
    rows[best, 600] = value
    pool = rows if np.isfinite(value) else np.delete(rows, best, axis=0)
    scores = np.sort(cdist(pool, pool, "sqeuclidean"))[:, 1 : len(pool) - B - 1].sum(axis=1)
    np.testing.assert_array_equal(Krum(B).aggregate(rows), pool[scores.argmin()])


def test_the_bounds_hold_when_threads_share_the_work(monkeypatch):
    monkeypatch.setattr(threads, "_WORTH_A_THREAD", 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    pools, rows = spy(monkeypatch, threads, "ThreadPoolExecutor"), vectors()
    assert_bounded([np.array_split(row, 4) for row in rows], np.array_split(rows[0], 4))
    assert pools == [(3,)]
