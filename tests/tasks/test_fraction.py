"""A server that asks only some of its clients in each round."""

from collections import Counter

import numpy as np
import pytest
from hosts import advance
from placements import assert_same, run_on

from bridge_flower import ConfigError, simulate
from bridge_flower.common import Clock
from bridge_flower.runtime.channels.base import Channel
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan, plan_without_data

KEYS = {"topology": "server", "nodes": 40, "fraction": 0.25, "b": 1, "rounds": 6}


def started(**keys):
    plan = make_plan(make_config(KEYS, keys))
    return plan, plan.host(plan.nodes)


def asked(plan, round):
    return set(plan.task.participants({}, Clock(round)).steppers)


@pytest.mark.parametrize(("fraction", "count"), [(0.29, 29), (0.255, 25), (0.001, 1)])
def test_every_client_is_as_likely_to_be_asked(fraction, count):
    plan, _ = started(algorithm="dgd", nodes=100, fraction=fraction)
    samples = [asked(plan, round) for round in range(400)]
    times = Counter(node for sample in samples for node in sample)

    assert set(map(len, samples)) == {count}
    assert max(abs(times[node] - 4 * count) for node in range(100)) < 5 * (4 * count) ** 0.5
    assert asked(started(algorithm="dgd", nodes=100, fraction=0.29, seed=1)[0], 0) != samples[0]


def test_the_server_averages_its_sample_and_the_others_do_nothing(monkeypatch):
    _, host = started(algorithm="dgd")
    advance(host, 2)
    before, senders, vector = dict(host.states), set(), Channel.vector
    monkeypatch.setattr(Channel, "vector", lambda *given: senders.add(given[2]) or vector(*given))
    advance(host, 1)

    sample = {node for node in range(40) if host.states[node] is not before[node]}
    assert len(sample) == 10
    assert senders == sample | {40}
    mean = np.mean([host.states[node]["w"] for node in sample], axis=0)
    np.testing.assert_allclose(host.states[40]["w"], mean, atol=1e-6)
    assert (host.tally["bytes_sent"], host.tally["missing"]) == (3 * 2 * 10 * mean.nbytes, 0)


def test_an_omniscient_attacker_sends_nothing_unless_it_is_asked():
    plan, honest = started(algorithm="dgd")
    late = min(asked(plan, 2) - asked(plan, 1) - asked(plan, 0))
    _, attacked = started(algorithm="dgd", byzantine=[late], attack="ipm")
    np.testing.assert_array_equal(advance(attacked, 2)[-1], advance(honest, 2)[-1])
    assert not np.allclose(advance(attacked, 1)[-1], advance(honest, 1)[-1])


def test_twenty_of_two_hundred_are_screened_although_twenty_attack():
    keys = KEYS | {"nodes": 200, "fraction": 0.1, "b": 20, "byzantine": 20, "rounds": 40}
    summary = simulate(**keys, attack="gaussian", model="softmax", eval_every=40).summary
    assert summary["accuracy"]["mean"] > 0.8
    assert summary["unscreened"] == 0
    assert summary["bytes_sent"] <= 40 * 2 * 20 * 650 * 4


def test_a_sample_that_is_too_small_to_screen_is_enlarged_with_a_warning():
    plan, _ = started(fraction=0.05)
    assert len(asked(plan, 0)) == 3
    assert plan.warnings == [
        "fraction=0.05 gives too few clients for robust, so the server asks 3."
    ]
    assert not started()[0].warnings


@pytest.mark.usefixtures("server")
def test_placement_changes_no_result():
    keys = KEYS | {"byzantine": 1, "attack": "alie", "trusted": 20, "repair": False}
    assert_same(run_on(3, **keys)[0], simulate(**keys))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"topology": "complete"}, "it is for topology=server"),
        ({"app": "."}, "an app's own strategy samples"),
        ({"fraction": 0}, "greater than 0"),
    ],
)
def test_it_is_refused_where_it_cannot_be_honoured(keys, words):
    with pytest.raises(ConfigError, match=words):
        plan_without_data(make_config(KEYS, keys))
