"""Whether a flagged neighbour passes for one whose data has drifted."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from bridge_flower.common.layout import Layout
from bridge_flower.data.datasets import load_dataset
from bridge_flower.data.samples import Samples
from bridge_flower.defences.detector import Detector, GradingDetector, opinions
from bridge_flower.rules.stacks.backends import stack_of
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


def slid(x):
    return np.roll(x, 1, 2)


def changed(plan, change):
    """Return the plan with node 0's images changed."""
    x, y = DIGITS.train.take(np.arange(len(DIGITS.train)))
    if change:
        own = plan.task.shards[0]
        x[own] = change(x[own].reshape(-1, 8, 8)).reshape(x[own].shape)
    return replace(plan, loaded=replace(DIGITS, train=Samples(x, y, 1)))


def verdict(rounds, change=None, **keys):
    """Return what node 1 makes of node 0 after so many more rounds."""
    plan = changed(plan_without_data(make_config(KEYS, {"rounds": 999}, keys)), change)
    host = plan.host(range(5), trained())
    memory = DETECTOR.start(plan.task.trainer.layout, 4)
    for _ in range(rounds):
        _, inbox, turn = next(s for s in host.channel.deliver(host, {}) if s[2].node == 1)
        memory = DETECTOR.combine(memory, inbox, turn.setting).memory
        host.step({})
    flagged, mild = opinions(memory)[0, 1], DETECTOR.mild(memory)[0]
    return ("unusual" if mild else "suspect") if flagged else "clear"


@pytest.mark.parametrize("change", [slid, lambda x: 3 * x])
def test_a_node_whose_images_have_changed_is_no_suspect(change):
    assert verdict(40, change) == "unusual"


@pytest.mark.parametrize("attack", ["gaussian", "label-flip", "sign-flip"])
def test_an_attacker_that_begins_as_late_is_one(attack):
    assert verdict(40, byzantine="[0]", attack=attack) == "suspect"


@pytest.mark.parametrize("shapes", [[(10, 64), (10,)], [(1, 649), (1,)]], ids=["classes", "number"])
def test_a_node_stays_no_suspect_however_far_the_others_have_converged(shapes):
    """Theirs are now a hundredth as long, as after months. Only a boosted step is still too far."""
    plan = plan_without_data(make_config(KEYS, {"rounds": 999}))
    host = plan.host(range(5), trained())
    _, inbox, turn = next(s for s in host.channel.deliver(host, {}) if s[2].node == 1)
    vectors, w = inbox.vectors(), inbox.own[0][0]
    setting = turn.setting._replace(layout=Layout.of(shapes))

    def is_mild(boost):
        sent = w + (vectors - w) * np.array([[boost], [0.01], [0.01], [0.01]], np.float32)
        box = replace(inbox, neighbours=stack_of([[vector] for vector in sent]))
        memory = DETECTOR.combine(DETECTOR.start(setting.layout, 4), box, setting).memory
        assert opinions(memory)[0, 0] > 20
        return DETECTOR.mild(memory)[0]

    assert (is_mild(3), is_mild(1000)) == (True, False)


def excluding(change=None, rounds="unlimited", **keys):
    """Return in what share of 25 rounds node 0 is heard, if all have flagged it."""
    keys |= {"detect": "exclude", "overlay": "direct", "rounds": rounds}
    plan = changed(plan_without_data(make_config(KEYS, keys)), change)
    host, heard = plan.host(range(5), trained()), []
    for state in host.states.values():  # as in a checkpoint of a release with no grades
        state |= Detector(5, 3.0, exclude=True).start(plan.task.trainer.layout, 4)
    for node in range(1, 5):
        host.states[node]["detector.over"][0] = 1
    for _ in range(35):  # in the first ten, the running mean of its steps is still honest
        record = host.states[1]["robust.record"][0].copy()
        host.step({})
        heard.append((host.states[1]["robust.record"][0] != record).any())
    assert opinions(host.states[1])[0, 1]
    return np.mean(heard[10:])


def test_an_excluded_node_whose_images_have_changed_is_heard_in_two_windows_of_five():
    assert (excluding(slid), excluding(slid, rounds=999)) == (0.4, 0)


@pytest.mark.parametrize("attack", ["gaussian", "label-flip", "backdoor"])
def test_an_excluded_suspect_is_never_heard(attack):
    assert excluding(byzantine="[0]", attack=attack) == 0
