"""Edges that come and go, and messages that are lost or late."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from federation import LocalGrid, ThreadedGrid
from flwr.app import Context, RecordDict
from hosts import advance, make_host, method
from processes import free_ports
from safetensors.numpy import load_file

from bridge_flower import simulate
from bridge_flower.algorithms.base import Algorithm
from bridge_flower.attacks import find_attack
from bridge_flower.attacks.adversary import Adversary
from bridge_flower.common import Clock
from bridge_flower.devices.trust.authority import write_federation
from bridge_flower.flower.app import client_app, server_app
from bridge_flower.runtime.channels.network import Network
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.simulate import run_in_process
from bridge_flower.topology.graph import Topology

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

UNEVEN = nx.gnp_random_graph(10, 0.6, seed=1)
DIRECTED = nx.gnp_random_graph(10, 0.5, seed=1, directed=True)


@dataclass
class Stamper(Algorithm):
    """Sends (its node, how many exchanges it has done), and notes what it hears."""

    per_round: int = 1
    heard: list = field(default_factory=list)

    def exchanges(self, round):
        return self.per_round

    def step(self, state, inbox, turn):
        node, now = state["w"].tolist()
        self.heard += [(node, now, *vector) for vector in inbox.vectors().tolist()]
        return {"w": state["w"] + [0, 1]}


def network(graph, seed=0, **conditions):
    return Network(Topology.of(graph), seed, **conditions)


def stamped(graph, rounds, per_round=1, attack="none", **conditions):
    """Return the tally, and a row (receiver, its stamp, sender, its stamp) for each message."""
    stamper, starts = Stamper(per_round), [(node, 0) for node in range(len(graph))]
    adversary = Adversary([] if attack == "none" else [0], [find_attack(attack)])
    parts = {"network": network(graph, **conditions), "adversary": adversary}
    host = make_host(stamper, graph, starts, **parts)
    advance(host, rounds)
    return host.tally, np.array(stamper.heard).reshape(-1, 4)


def edges_of(net, clock):
    """Return who hears whom: a row for each receiver."""
    return np.array([np.isin(range(10), net.links(node, clock).senders) for node in range(10)])


@pytest.mark.parametrize("graph", [UNEVEN, DIRECTED], ids=["undirected", "directed"])
def test_each_edge_is_up_for_its_share_of_the_rounds_and_with_its_reverse(graph):
    net, whole = network(graph, edge_uptime=0.7), nx.to_numpy_array(graph, dtype=bool).T
    rounds = np.array([edges_of(net, Clock(round)) for round in range(200)])
    assert not rounds[:, ~whole].any()
    assert not (rounds != rounds.mT)[:, whole & whole.T].any()
    assert len({edges.tobytes() for edges in rounds}) > 190
    assert rounds[:, whole].mean() == pytest.approx(0.7, abs=0.02)
    np.testing.assert_allclose(rounds[:, whole].mean(axis=0), 0.7, atol=0.12)


def test_the_edges_depend_on_the_seed_and_the_round_alone():
    used, fresh, other = (network(UNEVEN, seed, edge_uptime=0.5) for seed in (0, 0, 1))
    first = [edges_of(used, Clock(round)) for round in range(5)]
    np.testing.assert_array_equal(edges_of(used, Clock(2, 1)), first[2])
    np.testing.assert_array_equal(edges_of(fresh, Clock(3)), first[3])
    assert not np.array_equal(edges_of(other, Clock(3)), first[3])


@pytest.mark.parametrize("graph", [UNEVEN, DIRECTED], ids=["undirected", "directed"])
@pytest.mark.parametrize("uptime", [0.1, 0.6])
def test_dgd_mixes_by_the_metropolis_weights_of_the_rounds_graph(graph, uptime):
    net = network(graph, edge_uptime=uptime)
    for round in range(4):
        host = make_host(method("dgd"), graph, np.eye(10), rate=0, network=net, clock=Clock(round))
        mixing, edges = advance(host, 1), edges_of(net, Clock(round))
        degrees = edges.sum(axis=1)
        weights = edges / (1 + np.maximum.outer(degrees, degrees))
        np.testing.assert_allclose(mixing, weights + np.diag(1 - weights.sum(axis=1)), atol=1e-12)
        if not graph.is_directed():
            np.testing.assert_allclose([mixing.sum(axis=0), mixing.sum(axis=1)], 1)


@pytest.mark.parametrize("graph", [UNEVEN, DIRECTED], ids=["undirected", "directed"])
def test_an_edge_that_is_down_carries_nothing_and_misses_nothing(graph):
    tally, messages = stamped(graph, 10, edge_uptime=0.5)
    assert 0 < len(messages) < 10 * graph.to_directed().number_of_edges()
    assert (tally["bytes_sent"], tally["missing"]) == (16 * len(messages), 0)


@pytest.mark.parametrize("loss", [0.3, 1])
def test_a_share_of_the_messages_is_lost_and_counted_as_missing(loss):
    tally, messages = stamped(nx.complete_graph(10), 30, message_loss=loss)
    sent = 30 * 90
    assert tally["missing"] == sent - len(messages) == pytest.approx(loss * sent, rel=0.1)
    assert (tally["bytes_sent"], tally["dropped"]) == (16 * sent, 0)


def test_each_direction_and_exchange_loses_its_own_messages():
    net = network(nx.complete_graph(10), message_loss=0.5)
    first, second = edges_of(net, Clock()), edges_of(net, Clock(0, 1))
    assert not np.array_equal(first, first.T)
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("per_round", [1, 3])
@pytest.mark.parametrize("delay", [1, 3])
def test_a_late_message_is_one_that_was_sent_up_to_so_many_exchanges_ago(delay, per_round):
    tally, messages = stamped(UNEVEN, 24 // per_round, per_round, max_delay=delay)
    receivers, now, senders, then = messages.T
    expected = [(t, *edge) for t in range(24) for edge in sorted(UNEVEN.to_directed().edges)]
    assert list(zip(now, receivers, senders, strict=True)) == expected
    assert then.min() == 0
    ages, counts = np.unique((now - then)[now >= delay], return_counts=True)
    assert ages.tolist() == list(range(delay + 1))
    np.testing.assert_allclose(counts / counts.sum(), 1 / (delay + 1), atol=0.05)
    assert tally["bytes_sent"] == 16 * len(messages)


def test_under_all_three_a_message_still_comes_from_its_own_edge():
    conditions = {"edge_uptime": 0.7, "message_loss": 0.2, "max_delay": 2}
    tally, messages = stamped(DIRECTED, 20, **conditions)
    assert all(DIRECTED.has_edge(sender, receiver) for receiver, _, sender, _ in messages)
    assert set(messages[:, 1] - messages[:, 3]) == {0, 1, 2}
    assert tally["bytes_sent"] == 16 * (len(messages) + tally["missing"])


@pytest.mark.parametrize(
    ("attack", "count"), [("nan", "dropped"), ("malformed", "dropped"), ("silent", "missing")]
)
def test_with_delay_a_hostile_packet_still_reaches_no_algorithm(attack, count):
    tally, messages = stamped(nx.complete_graph(4), 10, attack=attack, max_delay=2)
    assert tally[count] == 3 * 10
    assert len(messages) == 3 * 2 * 10
    assert set(messages[:, 2]) == {1, 2, 3}


@pytest.mark.parametrize(
    "packet",
    [
        np.ones(2),
        np.ones((2, 2)),
        np.ones((3, 2), np.float32),
        np.array([[1, 1]] * 2 + [[1, np.inf]]),
    ],
    ids=["no past", "a short past", "another type", "a past that is not finite"],
)
def test_with_delay_a_packet_must_hold_every_age_in_good_form(packet):
    graph, stamper = nx.complete_graph(3), Stamper()
    host = make_host(stamper, graph, [(0, 0)], network=network(graph, max_delay=2))
    host.step({1: packet, 2: np.full((3, 2), 2.0)})
    assert stamper.heard == [(0, 0, 2, 2)]
    assert host.tally["dropped"] == 1


def test_bridge_t_learns_under_attack_on_a_bad_network():
    keys = {"nodes": 14, "topology": "complete", "edge_uptime": 0.8, "message_loss": 0.1}
    keys |= {"algorithm": "bridge-t", "byzantine": 2}
    plan = make_plan(make_config(keys, {"max_delay": 2, "learning_rate": 0.025}))
    host = plan.host(plan.nodes)
    assert plan.task.trainer.evaluate(list(advance(host, 60)))[1].mean() > 0.85
    assert host.tally["missing"] == pytest.approx(0.1 * 0.8 * 60 * 12 * 13, rel=0.15)


EVERYTHING = {"nodes": 6, "edge-probability": 0.8, "b": 1, "batch-size": 8, "learning-rate": 0.01}
EVERYTHING |= {"rounds": 7, "eval-every": 5, "checkpoint-every": 4, "round-grace": 30}
EVERYTHING |= {"edge-uptime": 0.9, "message-loss": 0.1, "max-delay": 2, "faulty-links": 1}
EVERYTHING |= {"momentum": 0.5, "nesterov": True, "local-steps": 2, "l1": 0.001}
EVERYTHING |= {"detect": "exclude", "detect-window": 1}
EVERYTHING |= {"byzantine": "4,1", "attack": "gaussian,adaptive", "attack-start": "1,5"}
POISONED = {"faulty-links": 0, "attack": "backdoor,malformed", "algorithm": "resist"}
POISONED |= {"options": "gossip-steps=2", "attack-start": "2,1"}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return EVERYTHING, simulate(**EVERYTHING, out=tmp_path_factory.mktemp("mixed"))


def assert_same(out, expected, entries=("suspects", "bytes_sent", "dropped", "missing")):
    models = {str(node): w for node, w in expected.models.items()}
    np.testing.assert_equal(load_file(Path(out, "models.safetensors")), models)
    summary = json.loads(Path(out, "summary.json").read_text())
    assert {key: summary[key] for key in entries} == {key: expected.summary[key] for key in entries}


def serve(grid, keys):
    server_app.app(grid, Context(1, 1, {}, RecordDict(), keys))


def test_the_mixed_run_has_unequal_degrees_losses_and_exclusions(mixed):
    keys, result = mixed
    assert len(set(make_plan(make_config(keys)).topology.degrees)) > 1
    assert result.summary["status"] == "completed"
    assert result.summary["missing"] > 0
    assert result.summary["suspects"][0]["flagged_by"] > 0


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("hosts", [1, 2, 6])
@pytest.mark.parametrize("overlay", ["relay", "direct"])
def test_the_mixed_run_is_the_same_on_any_hosts(mixed, overlay, hosts):
    keys, expected = mixed
    kind = ThreadedGrid if overlay == "direct" else LocalGrid
    serve(kind([client_app.app] * hosts), keys | {"overlay": overlay, "out": "out"})
    assert_same("out", expected)


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize(
    "overlay", [{}, {"overlay": "direct", "certs": "certs/watcher"}], ids=["relay", "direct"]
)
def test_the_mixed_run_is_the_same_on_devices(mixed, overlay):
    keys, expected = mixed
    grid = ThreadedGrid([client_app.app] * 6, real=True)
    list(write_federation(Path("certs"), list("012345"), [], 1))
    for node, (id, port) in enumerate(zip(grid.ids, free_ports(6), strict=True)):
        place = {"address": f"127.0.0.1:{port}", "certs": f"certs/node-{node}"}
        grid.contexts[id].node_config |= place
    serve(grid, keys | overlay | {"out": "out"})
    assert_same("out", expected, ["suspects"])


@pytest.mark.usefixtures("server")
def test_so_is_one_with_poison_and_several_exchanges_in_a_round():
    keys = EVERYTHING | POISONED
    serve(LocalGrid([client_app.app] * 2), keys | {"out": "out"})
    assert_same("out", simulate(**keys), ["suspects", "backdoor_success", "dropped", "missing"])


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("hosts", [0, 2], ids=["in process", "on two hosts"])
def test_the_mixed_run_is_the_same_after_a_resume(mixed, hosts):
    def cut(row):
        if row.round == 5:
            raise KeyboardInterrupt

    keys, expected = mixed
    plan = make_plan(make_config(keys, {"out": "cut"}))
    with pytest.raises(KeyboardInterrupt):
        run_in_process(plan, cut)
    assert Path("cut/checkpoint.safetensors").exists()
    if hosts:
        serve(LocalGrid([client_app.app] * hosts), {"resume": "cut"})
    else:
        simulate(resume="cut")
    assert_same("cut", expected)
