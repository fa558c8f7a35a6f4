"""Algorithms that step before they aggregate, against that order written out as a plain loop."""

from dataclasses import dataclass

import networkx as nx
import numpy as np
import oracles
import pytest
from hosts import Bowl, advance, make_host, method, models, packets, trained

from bridge_flower.algorithms.consensus import EndingInConsensus
from bridge_flower.algorithms.optimiser import Optimiser
from bridge_flower.algorithms.step_first import StepFirst
from bridge_flower.common.layout import Layout

GRAPH = nx.complete_graph(9)  # with 4 to 8 neighbours each, so that the weights differ
GRAPH.remove_edges_from([(0, 1), (0, 2), (0, 3), (0, 4), (1, 2), (1, 5), (6, 7)])
CENTRES = np.random.default_rng(0).standard_normal((9, 3))


def metropolis(node):
    weights = {i: 1 / (1 + max(GRAPH.degree[node], GRAPH.degree[i])) for i in GRAPH[node]}
    return weights | {node: 1 - sum(weights.values())}


def weighted_mean(x, weights):
    return np.average(x[list(weights)], axis=0, weights=list(weights.values()))


def weighted_scissor(x, node):
    weights = metropolis(node)
    for _ in range(2):
        distances = np.linalg.norm(x - weighted_mean(x, weights), axis=1)
        del weights[max(weights.keys() - {node}, key=distances.__getitem__)]
    return weighted_mean(x, weights)


DEFINITIONS = {
    "ios-original": weighted_scissor,
    "step-first+dgd": lambda x, node: weighted_mean(x, metropolis(node)),
    "step-first+bridge-m": lambda x, node: oracles.median(x[node], x[list(GRAPH[node])], 2),
}


@pytest.mark.parametrize("momentum", [0, 0.5])
@pytest.mark.parametrize("name", DEFINITIONS)
def test_it_steps_and_then_aggregates(name, momentum):
    def aggregated(x):
        return np.array([DEFINITIONS[name](x, node) for node in GRAPH])

    w, velocity = np.zeros((9, 3)), 0
    host = make_host(
        EndingInConsensus(method(name, 2), rounds=4, steps=2),
        GRAPH,
        w,
        lambda node, t: Bowl(CENTRES[node]),
        rate=lambda t: 0.5 / (1 + t),
        optimiser=Optimiser(momentum),
    )
    for t in range(4):
        host.step({})
        np.testing.assert_allclose(models(host), w)
        velocity = momentum * velocity + w - CENTRES
        w = aggregated(w - 0.5 / (1 + t) * velocity)
    np.testing.assert_allclose(advance(host, 1), aggregated(w))


def test_the_original_ios_measures_from_the_weighted_mean():
    # The weights are 1/4, 1/4 and 1/8, and 3/8 for node 0. The plain mean is 0.25, from which −10
    # is farthest. The weighted mean is −0.94, from which 9.5 is.
    graph = nx.Graph([(0, 1), (0, 2), (0, 3), *((3, leaf) for leaf in range(4, 10))])
    host = make_host(method("ios-original"), graph, [0])
    host.step(packets([-10, 1.5, 9.5]))
    assert models(host).item() == pytest.approx((-10 + 1.5) / 4 / (7 / 8))


@dataclass(frozen=True)
class Smoothing(StepFirst):
    def start(self, w, turn):
        return super().start(w, turn) | {"exchanges": np.zeros(1)}

    def combine(self, steps):
        return [(inbox.mix(), {"exchanges": state["exchanges"] + 1}) for state, inbox, _ in steps]

    def smooth(self, state, step, turn):
        return {"step": (state["step"] + step) / 2}


class WithStatistics(Bowl):
    layout = Layout(statistics=[slice(1, 2)])


def test_a_subclass_keeps_its_state_and_smooths_all_but_the_statistics():
    algorithm = EndingInConsensus(Smoothing(), rounds=2, steps=3)
    host = make_host(algorithm, nx.path_graph(2), np.zeros((2, 2)), lambda *_: WithStatistics(16))
    # The steps are 8 and 6, whose running means are 4 and 5. Those of the statistic are 8 and 4.
    assert advance(host, 2).tolist() == [[4 + 5, 8 + 4]] * 2
    assert host.states[0]["exchanges"] == 5


def test_a_poisoned_node_sends_its_step_times_the_scale():
    keys = {"algorithm": "ios-original", "attack": "label-flip", "attack-scale": 5}
    _, host = trained(keys | {"byzantine": [1], "consensus-steps": 1}, rounds=1)
    for node, scale in [(0, 1), (1, 5)]:
        w, step = host.states[node]["w"], host.states[node]["step"]
        assert step.any()
        np.testing.assert_allclose(host.vector(node), w + scale * step)


@pytest.mark.parametrize(("name", "same"), [("ios-original", "ios"), ("step-first+dgd", "dgd")])
def test_on_a_star_the_clients_step_first_in_any_case(name, same):
    hosts = [trained({"algorithm": each, "topology": "server"}, 2)[1] for each in (name, same)]
    np.testing.assert_array_equal(*map(models, hosts))
