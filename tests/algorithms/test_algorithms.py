"""Algorithms as a host runs them, on losses simple enough to step by hand."""

import networkx as nx
import numpy as np
import oracles
import pytest
from hosts import Bowl, make_host, method, models, packets

from bridge_flower.algorithms import StepContext
from bridge_flower.algorithms.base import Algorithm
from bridge_flower.common import Clock

BRIDGES = ["bridge-t", "bridge-m", "bridge-k", "bridge-b"]
STARTS = np.random.default_rng(0).standard_normal((9, 20))


# Node 0 stands at 10 with a gradient of 10, and steps by 5 from wherever it is sent.
BY_HAND = {
    "bridge-t": (2 + 4 + 8 + 16 + 10) / 5 - 5,
    "bridge-m": 8 - 5,
    "bridge-k": 2 - 5,  # 2 scores 1 + 2 + 6, and comes before 4, which scores the same
    "bridge-b": (2 + 10) / 2 - 5,  # selects 2, 8 and 1, and trims to 2
    "dgd": (1 + 2 + 4 + 8 + 16 + 1000 + 10) / 7 - 5,
    "local": 10 - 5,
    "centralized": 10 - 5,
}


@pytest.mark.parametrize("name", BY_HAND)
def test_one_step_is_as_computed_by_hand(name):
    host = make_host(method(name), nx.complete_graph(7), [10])
    host.step(packets([1, 2, 4, 8, 16, 1000]))
    assert models(host).item() == pytest.approx(BY_HAND[name])


@pytest.mark.parametrize("name", BRIDGES)
def test_bridge_steps_from_the_screened_vector_by_the_gradient_at_its_own(name):
    graph, algorithm = nx.circulant_graph(9, [1, 2, 3]), method(name)
    host = make_host(
        algorithm, graph, STARTS, lambda node, t: Bowl(node + t), lambda t: 1 / (2 + t)
    )
    w = STARTS
    for t in range(3):
        host.step({})
        y = np.array([oracles.screen(algorithm.rule, w[j], w[sorted(graph[j])]) for j in range(9)])
        w = y - (w - np.arange(9)[:, None] - t) / (2 + t)
        np.testing.assert_allclose(models(host), w, atol=1e-12)


def test_dgd_mixes_with_metropolis_weights():
    graph = nx.Graph([(0, 1), (1, 2), (1, 3), (2, 3), (3, 4), (3, 5)])
    host = make_host(method("dgd", 0), graph, np.eye(6), rate=0)
    host.step({})
    twentieths = [
        [15, 5, 0, 0, 0, 0],
        [5, 6, 5, 4, 0, 0],
        [0, 5, 11, 4, 0, 0],
        [0, 4, 4, 4, 4, 4],
        [0, 0, 0, 4, 16, 0],
        [0, 0, 0, 4, 0, 16],
    ]
    np.testing.assert_allclose(20 * models(host), twentieths)


def test_dgd_keeps_the_weight_of_a_neighbour_that_it_did_not_hear():
    host = make_host(method("dgd", 0), nx.complete_graph(4), [8], rate=0)
    host.step(packets([4, np.nan]))
    assert models(host).item() == 8 * 3 / 4 + 4 / 4


@pytest.mark.parametrize("name", BRIDGES)
def test_a_node_that_hears_nobody_steps_from_its_own_vector_and_is_counted(name):
    host = make_host(method(name), nx.complete_graph(7), [10])
    host.step({})
    assert models(host).item() == 5
    assert host.tally == {"bytes_sent": 6 * 8, "dropped": 0, "missing": 6, "unscreened": 1}


@pytest.mark.parametrize(
    ("last", "expected", "tally"),
    [
        pytest.param(np.array([np.nan]), 5, {"dropped": 1}, id="not finite"),
        pytest.param(np.zeros(2), 5, {"dropped": 1}, id="wrong size"),
        pytest.param(np.zeros(1, np.float32), 5, {"dropped": 1}, id="wrong type"),
        pytest.param(b"junk", 5, {"dropped": 1}, id="junk"),
        pytest.param(None, 10, {"missing": 1, "unscreened": 1}, id="silent"),
    ],
)
def test_a_bad_packet_proves_a_fault_and_lowers_b_but_silence_does_not(last, expected, tally):
    host = make_host(method("bridge-t", 1), nx.complete_graph(4), [10], rate=0)
    host.step(packets([1, 4]) | {3: last})
    assert models(host).item() == expected
    assert +host.tally == {"bytes_sent": 3 * 8, **tally}


def test_a_directed_edge_is_heard_at_its_head_alone():
    host = make_host(method("bridge-m", 0), nx.DiGraph([(0, 1)]), [0, 8], rate=0)
    host.step({})
    assert models(host).ravel().tolist() == [0, 4]
    assert host.tally["bytes_sent"] == 8


@pytest.mark.parametrize("name", BY_HAND)
def test_nodes_with_one_loss_reach_its_minimum(name):
    host = make_host(method(name), nx.complete_graph(9), STARTS, lambda node, t: Bowl(3))
    for _ in range(60):
        host.step({})
    np.testing.assert_allclose(models(host), 3, atol=1e-6)


def test_learning_alone_sends_and_counts_nothing():
    host = make_host(method("local", 0), nx.complete_graph(9), STARTS)
    host.step({})
    assert host.send() == {}
    assert host.tally.total() == 0


class Tracker(Algorithm):
    """Mixes w and a gradient s together, then s alone `round` more times, and steps along s."""

    def exchanges(self, round):
        return 1 + round

    def start(self, w, turn):
        return {"w": w, "s": turn.objective.gradient(w)}

    def send(self, state, turn):
        return state["s"] if turn.clock.exchange else np.concatenate([state["w"], state["s"]])

    def step(self, state, inbox, turn):
        w, s = (state["w"], inbox.mix()) if turn.clock.exchange else np.split(inbox.mix(), 2)
        if turn.clock.exchange == turn.clock.round:
            w = w - turn.rate * s
            s = turn.objective.gradient(w)
        return {"w": w, "s": s}


def test_an_algorithm_may_send_auxiliary_vectors_and_exchange_several_times_a_round():
    host = make_host(Tracker(), nx.path_graph(3), STARTS[:3])
    mix = np.array([[2, 1, 0], [1, 1, 1], [0, 1, 2]]) / 3
    w = STARTS[:3]
    for t in range(3):
        for exchange in range(1 + t):
            assert host.clock == Clock(t, exchange)
            host.step({})
        w = mix @ w - 0.5 * np.linalg.matrix_power(mix, 1 + t) @ (w - np.arange(3)[:, None])
        np.testing.assert_allclose(models(host), w)
    # Four directed edges carried three double vectors and three single ones.
    assert host.tally["bytes_sent"] == 4 * 9 * STARTS[0].nbytes


def test_a_step_can_read_its_arguments_by_either_name():
    seen = []

    class Reader(Algorithm):
        def step(self, state, inbox, turn):
            inbox.faults(5, lambda b: 2 * b + 1)
            seen.append((inbox, turn))
            return {}

    host = make_host(Reader(), nx.star_graph(3), {0: 0.0})
    host.step({1: np.ones(1), 3: np.ones(1)})
    [(inbox, turn)] = seen
    assert type(turn) is StepContext
    assert inbox.positions.tolist() == [0, 2]
    assert inbox.unscreened is True
