"""Whether a flagged neighbour passes for one whose data has drifted."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from bridge_flower.data.datasets import load_dataset
from bridge_flower.data.samples import Samples
from bridge_flower.defences.detector import GradingDetector, opinions
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import plan_without_data

KEYS = {"nodes": 5, "topology": "complete", "b": 1, "model": "softmax"}
DIGITS, BEFORE = load_dataset("digits"), 200
DETECTOR = GradingDetector(5, 3.0, exclude=False)


@cache
def trained():
    host = plan_without_data(make_config(KEYS, {"rounds": 999})).host(range(5))
    for _ in range(BEFORE):
        host.step({})
    return host.snapshot()


def verdict(rounds, change=None, **keys):
    """Return what node 1 makes of node 0 after so many more rounds."""
    plan = plan_without_data(make_config(KEYS, {"rounds": 999}, keys))
    if change:
        x, y = DIGITS.train.take(np.arange(len(DIGITS.train)))
        own = plan.task.shards[0]
        x[own] = change(x[own].reshape(-1, 8, 8)).reshape(x[own].shape)
        plan = replace(plan, loaded=replace(DIGITS, train=Samples(x, y, 1)))
    host = plan.host(range(5), trained())
    memory = DETECTOR.start(plan.task.trainer.layout, 4)
    for _ in range(rounds):
        _, inbox, turn = next(s for s in host.channel.deliver(host, {}) if s[2].node == 1)
        memory = DETECTOR.combine(memory, inbox, turn.setting).memory
        host.step({})
    flagged, mild = opinions(memory)[0, 1], DETECTOR.mild(memory)[0]
    return ("unusual" if mild else "suspect") if flagged else "clear"


@pytest.mark.parametrize("change", [lambda x: np.roll(x, 1, 2), lambda x: 3 * x])
def test_a_node_whose_images_have_changed_is_no_suspect(change):
    assert verdict(40, change) == "unusual"


@pytest.mark.parametrize("attack", ["gaussian", "label-flip", "sign-flip"])
def test_an_attacker_that_begins_as_late_is_one(attack):
    assert verdict(40, byzantine="[0]", attack=attack) == "suspect"
