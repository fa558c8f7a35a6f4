"""The recommended defence, against a plain definition, and what each of its parts is for."""

import math

import numpy as np
import oracles
import pytest
from hosts import final_accuracy, trained
from hosts import models as honest
from repository import ROOT

from bridge_flower.algorithms.base import StepContext
from bridge_flower.algorithms.optimiser import Optimiser
from bridge_flower.algorithms.robust import RobustGossip
from bridge_flower.common import Clock
from bridge_flower.rules import ARC, Robust

SHAPES = [(6, 2, 3, 3), (6,), (41, 30), (41,), (2, 1100), (2,)]
"""The last matrix is wider than the kernel's block."""
SEEDS = range(5)


def as_model(row, shapes=SHAPES):
    pieces = np.split(row, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def flat(model):
    return np.concatenate([array.ravel() for array in model])


def draw_rows(count, seed):
    rng = np.random.default_rng(seed)
    size = sum(map(math.prod, SHAPES))
    spreads = rng.choice([1, 1, 1, 2, 6], (count, 1)) * rng.uniform(0.2, 1, size)
    return 3 * rng.standard_normal(size) + spreads * rng.standard_normal((count, size))


@pytest.mark.parametrize("b", [0, 1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_rule_agrees_with_its_definition(b, dtype):
    for seed in SEEDS:
        own, *others = rows = draw_rows(2 * b + 5 + seed, seed).astype(dtype)
        exact, models = rows.astype(float), list(map(as_model, others))
        at_a_node = oracles.robust(exact[0], exact[1:], b, SHAPES)
        np.testing.assert_allclose(flat(Robust(b)(as_model(own), models)), at_a_node, atol=3e-3)
        at_a_server = oracles.server_robust(exact[1:], b, SHAPES)
        np.testing.assert_allclose(flat(Robust(b).aggregate(models)), at_a_server, atol=3e-3)
        np.testing.assert_allclose(
            Robust(b)(own, others), oracles.screen(Robust(b), own, others), atol=1e-4
        )


@pytest.mark.parametrize("likeness", [1, 0.6])
def test_a_joint_push_of_the_usual_length_loses_weight(likeness):
    rows = np.random.default_rng(0).standard_normal((20, 500))
    push = rows[0] / np.linalg.norm(rows[0])
    rows[:6] = likeness**0.5 * rows[0] + (1 - likeness) ** 0.5 * np.roll(rows[:6], 1, axis=1)
    assert Robust(6).aggregate(rows) @ push < 0.75 * rows.mean(axis=0) @ push


def test_a_weight_that_is_stored_outputs_last_is_screened_alike():
    models = [[row[:120].reshape(4, 30), row[120:124]] for row in draw_rows(9, 0)]
    models[0][0][:, 3] += 5
    weight, _ = Robust(2).aggregate(models)
    transposed, _ = Robust(2).aggregate([[w.T, bias] for w, bias in models])
    np.testing.assert_allclose(transposed.T, weight)


def test_equal_models_come_back_unchanged():
    model = np.random.default_rng(0).standard_normal(1000, np.float32)
    np.testing.assert_array_equal(Robust(2).aggregate([model] * 7), model)


@pytest.mark.parametrize("rule", [Robust(2), ARC(Robust(2))], ids=["alone", "chained"])
def test_a_push_on_inputs_that_nobody_uses_is_clipped(rule):
    """As a backdoor's is. It is too short to stand out by its length."""
    rng = np.random.default_rng(0)
    offsets = rng.standard_normal((14, 10, 400))
    offsets[:, :, :4] = 0
    offsets[:2, :, :4] = 1
    assert rule.aggregate(offsets)[:, :4].mean() < 0.75 * offsets[:, :, :4].mean()


def test_attackers_and_the_nodes_that_resist_them_cannot_widen_the_radius_together():
    rows = np.random.default_rng(0).standard_normal((13, 4))
    rows[:2], rows[2] = -1000, 1000
    assert abs(Robust(2).aggregate(rows)).max() < 2


def test_the_whole_distance_cannot_be_spent_on_one_small_array():
    rng = np.random.default_rng(0)
    models = [[rng.standard_normal((50, 50)), 0.01 * rng.standard_normal(5)] for _ in range(12)]
    models[:2] = [[np.zeros((50, 50)), np.full(5, 20.0)]] * 2
    # Each attacker keeps about a fifth of a typical value, since no array's scale is below a tenth.
    assert abs(Robust(2).aggregate(models)[1]).max() < 2 * 0.3 / 10


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_it_depends_neither_on_the_units_nor_on_the_order(scale):
    rows = draw_rows(11, 0).astype(np.float32)
    expected = flat(Robust(2).aggregate(map(as_model, rows)))
    result = flat(Robust(2).aggregate(map(as_model, rows[::-1] * np.float32(scale))))
    np.testing.assert_allclose(result / scale, expected, atol=3e-3)


@pytest.mark.parametrize(
    ("dtype", "vast"), [(np.float32, 3e38), (np.float64, 1e308), (np.float32, 1e4)]
)
@pytest.mark.parametrize("spread", [0, 1e-6, 1])
def test_b_vast_models_leave_it_among_the_honest_ones(dtype, vast, spread):
    rng = np.random.default_rng(0)
    for count in (6, 12):
        rows = (10 + spread * rng.uniform(-1, 1, draw_rows(count, 0).shape)).astype(dtype)
        rows[1:3] = rng.choice([vast, -vast], rows[1:3].shape)
        own, *others = map(as_model, rows)
        for result in (Robust(2)(own, others), Robust(2).aggregate(others)):
            assert abs(flat(result) - 10).max() <= spread + 1e-5


def test_arrays_that_are_frozen_sparse_or_empty_stay_finite():
    models = [
        [np.ones((4, 4)), np.zeros((9, 9)), np.zeros((0, 3)), np.array(1.0)] for _ in range(9)
    ]
    for node, model in enumerate(models):
        model[1][node, node] = 1
    models[0][0] = np.full((4, 4), 1.1)
    frozen, sparse, _, scalar = Robust(2).aggregate(models)
    np.testing.assert_allclose([*frozen.ravel(), scalar], 1, atol=0.005)
    assert 0.9 < np.trace(sparse) < 1.1


@pytest.mark.parametrize(
    ("optimiser", "round", "past"),
    [
        (Optimiser(), 0, 0),
        (Optimiser(), 3, 0.75),
        (Optimiser(), 100, 0.85),
        (Optimiser(local_steps=2), 100, 0.85**2),
        (Optimiser(momentum=0.9), 100, 0),
    ],
)
def test_a_node_sends_the_mean_of_its_recent_steps(optimiser, round, past):
    turn = StepContext(Clock(round), 200, 0.1, None, optimiser, 5, ())
    smoothed = RobustGossip(2).smooth({"step": np.ones(1)}, np.zeros(1), turn)
    assert smoothed["step"] == pytest.approx([past])


def test_a_sampled_clients_last_step_fades_with_the_rounds_since():
    turn = StepContext(Clock(100), 200, 0.1, None, Optimiser(), 5, ())
    state = {"step": np.ones(1), "trained": np.array([90])}
    assert RobustGossip(2).smooth(state, np.zeros(1), turn)["step"] == pytest.approx([0.85**10])


ONE_CLASS = {"partition": "one-class", "nodes": 20, "edge-probability": 0.8, "rounds": 100}


@pytest.mark.parametrize("topology", ["erdos-renyi", "server"])
def test_an_mlp_with_one_class_for_each_node_withstands_what_defeats_a_mean(topology):
    keys = ONE_CLASS | {"model": "mlp", "attack": "rotate", "learning-rate": 0.3}
    if topology == "server":
        keys = {k: v for k, v in keys.items() if k != "edge-probability"} | {"topology": topology}
    ours, mean = (final_accuracy(keys | {"algorithm": name}) for name in ("robust", "dgd"))
    assert ours > 0.75
    assert mean < 0.5


@pytest.mark.parametrize("name", ["divide", "swell", "coach", "blend", "fill"])
def test_the_held_out_attacks_run_and_move_the_result(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    keys = {"algorithm": "robust", "model": "mlp", "nodes": 12, "topology": "complete", "rounds": 3}
    clean, attacked = (
        honest(trained(keys | {"attack": attack, "byzantine": 2})[1])
        for attack in ("none", f"simulations.held_out:{name}")
    )
    assert 1e-4 < np.linalg.norm(clean - attacked) < np.linalg.norm(clean)
