"""The benchmarks compare like with like. How fast anything is, is not tested."""

import time

import numpy as np
import pytest
from hosts import honest_models

from bridge_flower.common.threads import thread_count
from bridge_flower.lab.bench import host, timing
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan


def test_a_rival_that_takes_too_long_is_stopped_and_marked(monkeypatch):
    monkeypatch.setattr(timing, "SLOW", 0.01)
    monkeypatch.setattr(timing, "PATIENCE", 0.05)
    calls = []
    rivals = {timing.OURS: list, "slow": lambda: calls.append(1) or time.sleep(600)}
    costs = timing.race(rivals, repeats=3)
    assert (costs["slow"], calls) == (timing.Cost(0.05, stopped=True), [1])
    assert not costs[timing.OURS].stopped


def test_every_rival_gets_the_same_threads():
    import torch
    from threadpoolctl import threadpool_info

    before = thread_count(), torch.get_num_threads()
    with timing.on_threads(2):
        pools = {pool["num_threads"] for pool in threadpool_info()}
        assert pools | {thread_count(), torch.get_num_threads()} == {2}
    assert (thread_count(), torch.get_num_threads()) == before


def test_the_plain_loop_does_the_same_round():
    # With b = 0 it does not matter that Flower's rule ranks a node's own vector.
    keys = {"nodes": 8, "b": 0, "byzantine": 0, "batch-size": 0, "decay-rounds": 0}
    plan = make_plan(make_config(keys, {"algorithm": "bridge-t"}))
    ours, models = plan.host(plan.nodes), [plan.task.initial()] * 8
    for _ in range(3):
        ours.step({})
        host._loop(plan, models)
    np.testing.assert_allclose(models, list(honest_models(ours).values()), atol=1e-6)


@pytest.mark.parametrize("algorithm", ["bridge-t", "bridge-b"])
def test_each_part_of_a_round_does_its_own_work(monkeypatch, algorithm):
    from bridge_flower.rules.trimmed_mean import Trimming
    from bridge_flower.tasks.models import linear

    work, screen_all = [], Trimming._screen_all
    monkeypatch.setattr(linear, "_add_gradient", lambda *_: work.append(1))
    monkeypatch.setattr(Trimming, "_screen_all", lambda *a: work.append(1000) or screen_all(*a))
    monkeypatch.setattr(host, "timed", lambda call: (work.clear(), call(), sum(work))[-1])
    parts = host.parts_of_a_round(
        make_plan(make_config({"algorithm": algorithm, "byzantine": 2})), 1
    )
    assert {name: cost.seconds for name, cost in parts.items()} == {
        "gradients": 48,
        "sending, validating, inboxes": 0,
        "screening": 1000,
        "the whole round": 1048,
    }
