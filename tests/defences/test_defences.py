"""A defence with memory, at a node and at a server, and the wrappers of algorithms."""

from functools import partial

import networkx as nx
import numpy as np
import pytest
from hosts import advance, make_host, method, trained
from toy_defence import Grudge

from bridge_flower import simulate
from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.bridge import Bridge
from bridge_flower.algorithms.consensus import EndingInConsensus
from bridge_flower.algorithms.star import Star
from bridge_flower.algorithms.wrapper import NOT_FORWARDED, Judged
from bridge_flower.common.layout import Layout
from bridge_flower.defences.detector import Detector
from bridge_flower.defences.memory import following
from bridge_flower.runtime.channels.base import Channel
from bridge_flower.runtime.snapshot import Snapshot

KEYS = {"algorithm": "toy_defence:Grudge", "nodes": 8, "b": 1, "byzantine": 1, "rounds": 30}
PLACES = [{"topology": "server"}, {"topology": "erdos-renyi", "edge-probability": 0.7}]


def test_a_node_remembers_a_sender_that_has_since_behaved():
    host = make_host(Bridge(Grudge(1)), nx.star_graph(3), {0: 0.0}, rate=0)
    for values in ([0, 100, 1], [0, 1, 4]):
        host.step({node: np.array([float(x)]) for node, x in enumerate(values, start=1)})
    assert host.states[0]["w"] == pytest.approx(
        (0 + 4 + 1 / 3) / 3
    )  # with its own, of the first round


@pytest.mark.filterwarnings("ignore:The loss rose")
@pytest.mark.parametrize("place", PLACES)
def test_a_new_defence_runs_by_its_name_and_its_memory_is_checkpointed(place):
    keys = KEYS | place | {"detect": "exclude"}
    plan, host = trained(keys, rounds=10)
    resumed = plan.host(plan.nodes, Snapshot.of(host.snapshot().arrays()))
    np.testing.assert_equal(advance(resumed, 20), advance(host, 20))
    np.testing.assert_equal(resumed.snapshot().states, host.snapshot().states)
    defended, plain = (
        simulate(**KEYS | place | other).summary["accuracy"]["mean"]
        for other in ({}, {"algorithm": "dgd"})
    )
    assert defended > plain + 0.2


def test_an_attackers_trials_leave_the_memory_as_it_was():
    """Each exchange adds a sender's one score, however often the attacker has tried its update."""
    keys = KEYS | {"topology": "complete", "attack": "adaptive", "detect": "rank"}
    plan, host = trained(keys, rounds=3)
    counts = [host.states[node]["detector.run"][:, 1] for node in plan.task.reported(plan.nodes)]
    assert np.unique(counts).tolist() == [3]


def test_memory_follows_senders_by_name_on_every_axis():
    start = partial(Grudge(1).start, Layout())
    memory = {"grudge.pairs": np.arange(9.0).reshape(3, 3), "other": np.ones(3)}
    moved = following(memory, start, "abc", "cxya")
    assert moved["grudge.pairs"].tolist() == [[8, 0, 0, 6], [0] * 4, [0] * 4, [2, 0, 0, 0]]
    assert moved["other"] is memory["other"]


@pytest.mark.parametrize(
    ("wrap", "own"),
    [
        (lambda inner: Judged(inner, Detector(1, 3, False)), {"start"}),
        (lambda inner: EndingInConsensus(inner, 5, 2), {"exchanges"}),
        (
            lambda inner: Star(inner, 9),
            {"exchanges", "start", "send", "boosted", "descends_from_own"},
        ),
    ],
)
def test_a_wrapper_forwards_all_that_it_does_not_define(wrap, own):
    parts = {name for name in dir(Algorithm) if not name.startswith("_")} - NOT_FORWARDED
    inner = type("Inner", (Algorithm,), {name: object() for name in [*parts, "step"]})()
    wrapper = wrap(inner)
    assert {name for name in parts if getattr(wrapper, name) is not getattr(inner, name)} == own


@pytest.mark.parametrize("name", ["bridge-t", "bridge-k", "robust", "resist", "step-first+dgd"])
def test_many_steps_at_once_are_the_steps_one_by_one(name):
    starts = np.random.default_rng(0).normal(size=(7, 5))
    host = make_host(method(name), nx.complete_graph(7), starts)
    algorithm, steps = host.stepper.algorithm, list(host.channel.deliver(host, {}))
    np.testing.assert_equal(algorithm.step_all(steps), [algorithm.step(*each) for each in steps])


def test_a_run_that_simulates_nothing_has_the_channel_of_a_device():
    _, host = trained({"nodes": 6, "topology": "complete", "b": 1}, rounds=1)
    assert type(host.channel) is Channel
