"""The first form of our defence, against a plain definition, and what each part is for."""

import itertools
from pathlib import Path

import numpy as np
import oracles
import pytest
from hosts import final_accuracy, honest_models, trained

from bridge_flower.rules import IOS, RobustV1
from bridge_flower.rules.robust_v1 import gated_mean
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan

ROOT = Path(__file__).parent.parent


def screened(own, neighbours, b, drift):
    return gated_mean(stack_of([[own]]), stack_of([row] for row in neighbours), b, [drift])[0]


def draw_inbox(b, seed, length=40):
    """Return a node's vector, its neighbours' and a drift. The first b shrink the model."""
    rng = np.random.default_rng([b, seed])
    model, drift = 3 * rng.standard_normal((2, length))
    spreads = rng.choice([1, 1, 1, 2, 9], (2 * b + 2 + rng.integers(7), 1))
    rows = model + spreads * rng.standard_normal((len(spreads), length))
    rows[1 : 1 + b] -= rng.uniform(0, 0.5) * model
    return rows[0], rows[1:], drift


SEEDS = range(20)
every_b = pytest.mark.parametrize("b", [1, 2, 5])


@pytest.mark.parametrize("b", [0, 1, 2, 5])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-10)])
def test_the_rule_agrees_with_its_definition(b, dtype, tolerance):
    rule = RobustV1(b)
    for seed, length in itertools.product(SEEDS, [1, 5, 40]):
        own, rows, _ = (array.astype(dtype) for array in draw_inbox(b, seed, length))
        at_a_node, at_a_server = oracles.screen(rule, own, rows), oracles.aggregate(rule, rows)
        np.testing.assert_allclose(rule(own, rows), at_a_node, rtol=0, atol=tolerance)
        np.testing.assert_allclose(rule.aggregate(rows), at_a_server, rtol=0, atol=tolerance)


@every_b
@pytest.mark.parametrize("length", [2, 40, 5000])
def test_with_a_drift_it_agrees_with_its_definition(b, length):
    for seed in SEEDS:
        own, rows, drift = draw_inbox(b, seed, length)
        expected = oracles.robust_v1(own, rows, b, drift)
        np.testing.assert_allclose(screened(own, rows, b, drift), expected, rtol=0, atol=1e-10)


@every_b
def test_a_model_or_drift_with_no_direction_of_its_own_agrees_with_the_definition(b):
    for seed in SEEDS:
        w, rows, d = draw_inbox(b, seed)
        for own, drift in [(0 * w, d), (w, 0 * d), (0 * w, 0 * d), (w, -2 * w + d / 100)]:
            expected = oracles.robust_v1(own, rows, b, drift)
            np.testing.assert_allclose(screened(own, rows, b, drift), expected, rtol=0, atol=1e-10)


@every_b
def test_distant_attackers_move_it_less_the_farther_they_are(b):
    for seed in SEEDS:
        own, rows, drift = draw_inbox(b, seed)
        away = np.random.default_rng(seed).standard_normal(rows[:b].shape)
        near, far, farthest = (
            screened(own, np.vstack([rows[:b] + size * away, rows[b:]]), b, drift)
            for size in (100, 1000, 1e9)
        )
        assert np.linalg.norm(far - farthest) <= np.linalg.norm(near - farthest) / 10


@every_b
@pytest.mark.parametrize("along", ["the model", "the drift"])
def test_along_either_axis_it_stays_near_the_honest_nodes(b, along):
    for seed in SEEDS:
        own, rows, drift = draw_inbox(b, seed)
        axes = np.linalg.qr(np.column_stack([own, drift]))[0].T
        axis = axes[0 if along == "the model" else 1]
        # The honest nodes agree on this axis to within 0.01, and the attackers are 2 away.
        rows += np.outer((own - rows) @ axis + np.linspace(-0.01, 0.01, len(rows)), axis)
        rows[:b] += 2 * axis
        assert abs((screened(own, rows, b, drift) - own) @ axis) <= 0.03


def test_one_step_is_as_computed_by_hand():
    # The centre is (10, 0) and the radius 3. The attacker is within it, but 2 off along the
    # model, where 0.45 is allowed. So its weight is (0.45 / 2)³, and its offset is cut to 0.
    neighbours = np.array([[10, 3], [10, -3], [10, 3], [10, -3], [8, 0.0]])
    assert RobustV1(1)(np.array([10.0, 0]), neighbours) == pytest.approx([10, 0])
    assert IOS(1)(np.array([10.0, 0]), neighbours)[0] == pytest.approx(9.6)


def test_an_honest_outlier_is_weighed_down_but_kept():
    neighbours = np.array([[10, 1], [10, -1], [10, 1], [10, -1], [10, 0], [10, 3.0]])
    # The centre is (10, 0.2), the radius 1.2, and the outlier 2.8 away.
    assert RobustV1(1)(np.array([10.0, 0]), neighbours)[1] == pytest.approx((9 / 7) / (6 + 3 / 7))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [1e4, 1e19, 1e30, "max"])
@pytest.mark.parametrize("model", [0, 5])
def test_huge_updates_leave_it_among_the_honest(dtype, size, model):
    rng = np.random.default_rng(0)
    own, *honest = (model + rng.standard_normal((6, 50))).astype(dtype)
    own *= bool(model)
    size = np.finfo(dtype).max if size == "max" else size
    malicious = np.array([np.full(50, size), rng.choice([-1, 1], 50) * size], dtype)
    for result in (
        RobustV1(2)(own, [*malicious, *honest]),
        RobustV1(2).aggregate([*malicious, *honest]),
    ):
        assert np.linalg.norm(result - model) < np.linalg.norm(honest[0] - model)


def test_a_node_moves_by_the_mean_of_its_recent_steps():
    plan = make_plan(make_config({"algorithm": "robust-v1", "byzantine": 0, "batch-size": 0}))
    host = plan.host([0])  # it hears nobody, so y is its own vector
    w = step = trail = host.states[0]["w"]
    for t in range(3):
        host.step({})
        step = 0.9 * step - 0.1 * plan.rate(t) * plan.objective(0, t).gradient(w)
        w, trail = w + step, 0.98 * trail + 0.02 * w
    np.testing.assert_allclose(host.states[0]["w"], w, atol=1e-6)
    np.testing.assert_allclose(host.states[0]["trail"], trail, atol=1e-6)


def accuracy(**keys):
    return final_accuracy(keys)


def test_on_one_class_for_each_node_it_withstands_what_defeats_a_mean_and_bridge_t(mnist_dir):
    keys = {"dataset": "mnist", "data_dir": mnist_dir, "partition": "one-class", "rounds": 100}
    keys |= {"b": 4, "byzantine": 4, "attack": "ipm,dissensus"}
    ours = accuracy(**keys, algorithm="robust-v1")
    assert ours > 0.7
    assert ours > max(accuracy(**keys, algorithm=name) for name in ("dgd", "bridge-t")) + 0.1


@pytest.mark.parametrize("name", ["sidestep", "graft", "rotate", "starve"])
def test_the_tailored_attacks_run_and_move_the_result(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    keys = {"algorithm": "robust-v1", "nodes": 12, "topology": "complete", "rounds": 5}
    models = []
    for attack in ("none", f"simulations.tailored:{name}"):
        _, host = trained(keys | {"attack": attack}, 5)
        models.append(next(iter(honest_models(host).values())))
    assert 1e-4 < np.linalg.norm(models[0] - models[1]) < np.linalg.norm(models[0])
