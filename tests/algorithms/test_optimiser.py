"""The local descent, its step sizes, and the keys that rule each other out."""

import networkx as nx
import numpy as np
import pytest
from hosts import Bowl, advance, make_host, method, packets

from bridge_flower import ConfigError
from bridge_flower.algorithms.optimiser import Adam, Optimiser
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan, plan_without_data

SMALL = {"algorithm": "bridge-t", "nodes": 8, "topology": "complete", "byzantine": 1, "b": 1}
CENTRE, CURVATURE = np.array([3, -2, 0.2, -0.1]), np.array([1, 0.5, 1, 2])
RULES = ["dgd", "bridge-t", "bridge-m", "ios", "nnm+bridge-k", "resist", "kuwaranancharoen"]


def bowl(node, round):
    return Bowl(CENTRE, CURVATURE)


def alone(rate, **keys):
    optimiser = Optimiser(**keys)
    graph = nx.empty_graph(1)
    return make_host(method("local"), graph, [np.ones(4)], bowl, rate, optimiser=optimiser)


def planned(**keys):
    return make_plan(make_config(SMALL, keys))


def sketched(**keys):
    return plan_without_data(make_config(SMALL, keys))


@pytest.mark.parametrize("local_steps", [1, 3])
@pytest.mark.parametrize(("momentum", "nesterov"), [(0, False), (0.9, False), (0.9, True)])
def test_a_node_alone_steps_as_torch_does(momentum, nesterov, local_steps):
    torch = pytest.importorskip("torch")
    from torch.optim.sgd import sgd  # what `SGD.step` calls, without its slow imports

    def rate(round):
        return 0.3 / (1 + round)

    host = alone(rate, momentum=momentum, nesterov=nesterov, local_steps=local_steps)
    w, buffers = torch.ones(4, dtype=torch.float64), [None]
    fixed = {"weight_decay": 0, "dampening": 0, "maximize": False, "foreach": False}
    for round in range(6):
        for _ in range(local_steps):
            gradient = torch.tensor(CURVATURE * (w.numpy() - CENTRE))
            sgd(
                [w],
                [gradient],
                buffers,
                lr=rate(round),
                momentum=momentum,
                nesterov=nesterov,
                **fixed,
            )
        np.testing.assert_allclose(advance(host, 1)[0], w.numpy(), rtol=1e-12)


def test_adam_steps_from_the_screened_point_by_the_gradient_at_the_nodes_own():
    # Its first step is the rate times the gradient's sign: −1 at the node's −2, and +1 at 4.
    host = make_host(method("bridge-m"), nx.complete_graph(5), [-2], optimiser=Adam(decay=0.1))
    found = advance(host, 1, lambda host: packets([4, 4, 4, 99])).item()
    assert found == pytest.approx(4 * (1 - 0.5 * 0.1) + 0.5)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [3, 2.5]),
        ({"momentum": 0.5}, [3, 2]),
        ({"momentum": 0.5, "nesterov": True}, [2.5, 1.875]),
        ({"local_steps": 2}, [1.5, 1.625]),
        ({"l1": 1}, [2.5, 2.25]),
    ],
    ids=str,
)
def test_the_step_is_from_the_screened_point_by_the_gradient_at_the_nodes_own(keys, expected):
    # The median is 4 in both rounds, the node starts at 2, and its gradient is w.
    optimiser = Optimiser(**keys)
    host = make_host(method("bridge-m"), nx.complete_graph(5), [2], optimiser=optimiser)
    found = [advance(host, 1, lambda host: packets([4, 4, 4, 99])).item() for _ in range(2)]
    assert found == pytest.approx(expected)


def test_local_steps_take_the_batches_that_so_many_rounds_would():
    def models(rounds, **keys):
        plan = planned(algorithm="local", schedule="constant", momentum=0.5, **keys)
        return advance(plan.host([0]), rounds)

    np.testing.assert_array_equal(models(4, local_steps=3), models(12))
    assert not np.array_equal(models(4, local_steps=3), models(4))


def test_the_l1_step_shrinks_by_the_rate_times_the_weight_and_stops_at_zero():
    # The plain step leads to (2, 0.25, 0.6, -0.1).
    np.testing.assert_allclose(advance(alone(0.5, l1=0.6), 1), [[1.7, 0, 0.3, 0]])


@pytest.mark.parametrize(
    ("name", "keys"),
    [(name, {"momentum": 0.3, "nesterov": True, "local_steps": 2}) for name in RULES]
    + [("bridge-t", {}), ("next", {})],
    ids=str,
)
def test_with_l1_the_nodes_reach_the_lasso_optimum(name, keys):
    starts = np.random.default_rng(0).normal(size=(6, 4))
    # Momentum multiplies the gradient of a node at rest, so the weight goes with it.
    optimiser = Optimiser(l1=0.5 / (1 - keys.get("momentum", 0)), **keys)
    host = make_host(method(name), nx.complete_graph(6), starts, bowl, 0.3, optimiser=optimiser)
    np.testing.assert_allclose(
        advance(host, 100 if not keys else 40), [[2.5, -1, 0, 0]] * 6, atol=1e-4
    )


@pytest.mark.parametrize("algorithm", ["bridge-t", "ios", "clipped-gossip"])
def test_the_options_learn_together_under_attack(algorithm):
    keys = {"momentum": 0.5, "nesterov": True, "local_steps": 2, "l1": 0.005}
    plan = planned(algorithm=algorithm, learning_rate=0.02, **keys)
    models = advance(plan.host(plan.nodes), 30)
    assert plan.task.trainer.evaluate(list(models))[1].min() > 0.85


@pytest.mark.parametrize("algorithm", [*RULES, "mozi", "balance", "clipped-gossip"])
def test_each_option_changes_a_method_that_takes_it(algorithm):
    def bits(**keys):
        options = "warm-up=1" if algorithm == "kuwaranancharoen" else ""
        plan = planned(algorithm=algorithm, options=options, **keys)
        return advance(plan.host(plan.nodes), 2).tobytes()

    changes = [{}, {"momentum": 0.5}, {"momentum": 0.5, "nesterov": True}]
    changes += [{"local_steps": 2}, {"l1": 0.01}, {"optimizer": "adam", "learning_rate": 0.05}]
    assert len({bits(**keys) for keys in changes}) == len(changes)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"schedule": "constant"}, [0.6, 0.6, 0.6]),
        ({"schedule": "inverse"}, [0.6, 0.6 / 4, 0.6 / 9]),
        ({"schedule": "inverse-sqrt"}, [0.6, 0.6 / 2, 0.6 / 3]),
        ({"algorithm": "bridge-t"}, [0.6, 0.6 / 4, 0.6 / 9]),
        ({"algorithm": "resist"}, [0.6, 0.6, 0.6]),
        ({"algorithm": "resist", "schedule": "inverse"}, [0.6, 0.6 / 4, 0.6 / 9]),
    ],
    ids=str,
)
def test_each_schedule_follows_its_formula(keys, expected):
    rate = sketched(learning_rate=0.6, decay_rounds=10, **keys).rate
    assert [rate(0), rate(30), rate(80)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("keys", "key", "reason"),
    [
        ({"algorithm": "d-get", "momentum": 0.5}, "momentum", "d-get has a step of its own"),
        ({"algorithm": "next", "local_steps": 2}, "local-steps", "next has a step of its own"),
        ({"algorithm": "byrdie", "l1": 0.1}, "l1", "byrdie has a step of its own"),
        ({"algorithm": "icwtm", "nesterov": True}, "nesterov", "icwtm has a step of its own"),
        ({"algorithm": "d-get", "optimizer": "adam"}, "optimizer", "d-get has a step of its own"),
        ({"optimizer": "adamw", "momentum": 0.5}, "momentum", "it is for optimizer=sgd"),
        ({"optimizer": "task"}, "optimizer", "the run has no task"),
        ({"problem": "multi-label"}, "problem", "needs a task"),
        ({"nesterov": True}, "nesterov", "a momentum above 0"),
        ({"decay_rounds": 0, "schedule": "inverse"}, "schedule", "decay-rounds=0"),
        ({"algorithm": "local", "detect": "rank"}, "detect", "no node hears another"),
        ({"algorithm": "icwtm", "max_delay": 1}, "max-delay", "differs in kind"),
        (
            {"algorithm": "byrdie", "options": "inner-steps=2", "max_delay": 1},
            "max-delay",
            "differs in kind",
        ),
        (
            {"algorithm": "resist", "overlay": "direct", "staleness": 1},
            "staleness",
            "several exchanges",
        ),
        ({"staleness": 1}, "staleness", "needs overlay=direct"),
    ],
    ids=str,
)
def test_a_key_that_cannot_be_honoured_is_refused_in_one_line(keys, key, reason):
    with pytest.raises(ConfigError, match=rf"\A{key} .*{reason}.*\Z"):
        sketched(**keys)


@pytest.mark.parametrize(
    ("cause", "keys", "words"),
    [
        ({"attack": "none"}, {"attack-start": 5}, "attack=none"),
        ({"attack": "none"}, {"faulty-links": 1}, "attack=none"),
        ({"attack": "mimic"}, {"attack-scale": 2}, "attack=mimic"),
        ({}, {"detect-window": 2, "detect-threshold": 2}, "detect=off"),
        ({"schedule": "constant"}, {"decay-rounds": 9}, "a constant schedule"),
        ({"algorithm": "resist"}, {"decay-rounds": 9}, "a constant schedule"),
        ({}, {"certs": "certs", "insecure": True, "join-timeout": 5}, "overlay=relay"),
        ({}, {"download": True}, "dataset=digits"),
        (
            {"algorithm": "local"},
            {"edge-uptime": 0.5, "message-loss": 0.1, "max-delay": 1, "faulty-links": 1},
            "algorithm=local",
        ),
    ],
    ids=str,
)
def test_a_key_that_is_left_idle_gets_a_warning(cause, keys, words):
    assert sketched(**cause).warnings == []
    expected = {f"{key} has no effect with {words}." for key in keys}
    assert set(sketched(**cause, **keys).warnings) == expected


@pytest.mark.parametrize(
    "keys",
    [
        {"algorithm": "next", "l1": 0.1},
        {"algorithm": "byrdie", "max_delay": 1},
        {"algorithm": "resist", "schedule": "inverse", "decay_rounds": 9},
        {"schedule": "constant", "decay_rounds": 0},
        {"detect": "rank", "detect_window": 2, "detect_threshold": 2},
        {"overlay": "direct", "staleness": 1},
    ],
    ids=str,
)
def test_keys_that_go_together_pass_without_a_word(keys):
    assert sketched(**keys).warnings == []
