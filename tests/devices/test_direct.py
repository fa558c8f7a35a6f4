"""The direct overlay between threads, over real TLS on loopback, with one hostile peer."""

import itertools
import threading
import time
import tracemalloc
from contextlib import ExitStack, suppress
from dataclasses import replace

import grpc
import networkx as nx
import numpy as np
import pytest
from direct_network import RUN, SIZE, FakeHost, Network
from processes import wait_for

from bridge_flower import ConfigError, simulate
from bridge_flower.common import Clock
from bridge_flower.devices.direct.fetching.link import Link
from bridge_flower.devices.direct.overlay import LostError, Stopped
from bridge_flower.devices.direct.protocol import wire
from bridge_flower.devices.direct.protocol.transport import Route, call
from bridge_flower.devices.direct.stopper import Stopper
from bridge_flower.devices.direct.watcher import Watcher
from bridge_flower.devices.direct.wiring import run_id
from bridge_flower.devices.trust.authority import Authority
from bridge_flower.devices.trust.identity import tls_name
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.loop import run_rounds
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.results.recorder import Intervals, Recorder


@pytest.fixture
def network():
    with ExitStack() as stack:
        yield lambda graph, **options: Network(graph, stack, **options)


def answer(round, payload=None):
    payload = payload or wire.bundle([wire.encode(np.full(SIZE, round, np.float32))])
    return wire.frames(RUN, Clock(round), payload)


def assert_in_step(hosts, others=(), rounds=20):
    nodes = {host.node for host in hosts}
    for host in hosts:
        assert list(host.heard) == list(range(rounds))
        for round, heard in host.heard.items():
            expected = dict.fromkeys(nodes - {host.node}, round)
            assert {s: r for s, r in heard.items() if s not in others} == expected


def test_a_directed_graph_trains_exactly_as_in_process(network):
    graph = nx.DiGraph([(0, 1), (0, 2), (1, 2), (2, 3), (3, 1), (1, 0)])
    keys = {"algorithm": "bridge-m", "byzantine": "3", "attack": "malformed", "rounds": 20}
    plan, net = make_plan(make_config(keys), graph), network(graph)
    hosts = [plan.host([node]) for node in graph]

    def train(node):
        run_rounds(hosts[node], net.open(node), Recorder(Intervals(20)))

    list(net.pool.map(train, graph))
    expected = simulate(topology=graph, **keys)
    for node, w in expected.models.items():
        np.testing.assert_array_equal(hosts[node].states[node]["w"], w)
    assert sum(host.tally["dropped"] for host in hosts) == expected.summary["dropped"] == 20


def test_peers_start_in_any_order(network):
    net, futures = network(nx.complete_graph(3)), []
    for node in (2, 0, 1):
        futures.append(net.start(node, FakeHost(node)))
        time.sleep(0.5)
    assert_in_step([future.result(60) for future in futures])


def test_a_model_above_grpcs_limit_crosses(network):
    net = network(nx.path_graph(2), rounds=2)
    futures = [net.start(node, FakeHost(node, size=3_000_000)) for node in (0, 1)]
    assert_in_step([future.result(60) for future in futures], rounds=2)


def silent(requests, context):
    yield from (b"" for _ in requests if False)


def cut_short(requests, context):
    for _ in requests:
        yield next(answer(10, [bytes(4 * SIZE)]))[:100]


def replaying(requests, context):
    for _ in requests:
        yield from answer(0)


def oversized(requests, context):
    yield from answer(1000, [bytes(2**20)] * 1000)


def one_huge_frame(requests, context):
    yield bytes(3 * 2**20)


@pytest.mark.parametrize(
    ("fetch", "words"),
    [
        (silent, ""),
        (replaying, "replayed an earlier round"),
        (oversized, "larger than our model"),
        (one_huge_frame, ""),
        (cut_short, "do not add up"),
    ],
)
def test_a_hostile_neighbour_is_not_heard_and_does_not_set_the_pace(network, fetch, words, caplog):
    # Waiting out the grace in each round would take 400 s, far past the time given to `train`.
    net = network(nx.complete_graph(4), rounds=200, round_grace=2, round_timeout=2)
    net.impersonate(3, fetch)
    hosts = net.train(range(3))

    assert_in_step(hosts, others=[3], rounds=200)
    assert not any(3 in heard for host in hosts for round, heard in host.heard.items() if round)
    assert words in caplog.text


def test_a_sender_that_stalls_halfway_is_outlasted(network):
    def half(requests, context):
        yield next(answer(1000, [bytes(2**21)]))
        yield from silent(requests, context)

    net = network(nx.complete_graph(4), rounds=5, round_timeout=2)
    net.impersonate(3, half)
    futures = [net.start(node, FakeHost(node, size=2**19)) for node in range(3)]
    assert_in_step([future.result(60) for future in futures], rounds=5)


def test_a_flood_fills_no_memory_and_counts_once_in_each_exchange(network):
    sent, frame = itertools.count(), wire.bundle([wire.encode(np.zeros(200_000, np.float32))])

    def flood(requests, context):
        for round in itertools.count():
            yield from answer(round, frame)
            next(sent)

    net = network(nx.complete_graph(3), rounds=10, round_timeout=2)
    net.impersonate(2, flood)
    slow = [FakeHost(node, lambda round: time.sleep(0.2), size=200_000) for node in (0, 1)]
    tracemalloc.start()
    hosts = [future.result(60) for future in [net.start(host.node, host) for host in slow]]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert_in_step(hosts, others=[2], rounds=10)
    # Each victim read 11 packets, and its window of 4 MiB holds 6 more. Unchecked, it is thousands.
    assert next(sent) < 2 * 25
    assert peak < 50e6


def test_a_flood_of_calls_does_not_stop_training(network):
    net, over = (
        network(nx.star_graph(3), rounds=100, round_grace=0.5, round_timeout=3),
        threading.Event(),
    )
    insider = net.authority.node("3")

    def flood():
        with Route(net.addresses[0], tls_name("0"), insider).channel() as channel:
            while not over.is_set():
                endless = itertools.repeat(wire.request(RUN, Clock()))
                with suppress(grpc.RpcError):
                    next(call(channel, "Fetch", endless, "", timeout=1), None)

    flooders = [net.pool.submit(flood) for _ in range(3)]
    try:
        hub, *_ = net.train(range(3))
    finally:
        over.set()
    assert [flooder.result() for flooder in flooders] == [None] * 3
    assert hub.heard[99] == {1: 99, 2: 99}


def test_no_faulty_peer_drags_a_node_to_a_false_round(network):
    def boasting(requests, context):
        for _ in requests:
            yield from answer(90)

    net = network(nx.complete_graph(4), rounds=100, round_timeout=2)
    net.impersonate(3, boasting)
    assert_in_step(net.train(range(3)), others=[3], rounds=100)


@pytest.mark.parametrize("whose", ["another node's", "another authority's"])
def test_a_false_certificate_is_not_heard(network, whose, caplog):
    net = network(nx.complete_graph(4), round_timeout=2)
    false = net.authority.node("2") if whose == "another node's" else Authority.new().node("3")

    def honest_looking(requests, context):
        for request in requests:
            yield from answer(wire.read_request(RUN, request).round)

    net.impersonate(3, honest_looking, replace(false, authority=net.authority.node("3").authority))
    assert_in_step(net.train(range(3)))
    assert "Node 3 is not heard: TLS failed" in caplog.text


def test_only_a_neighbour_in_this_run_gets_parameters(network):
    net, request = network(nx.path_graph(3)), wire.request(RUN, Clock())
    neighbour = net.authority.node("1")
    foreign = replace(Authority.new().node("1"), authority=neighbour.authority)
    denied, unavailable = grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAVAILABLE
    with net.open(0) as direct:
        direct.outbox.publish(Clock(), {"1": [b"parameters"]})
        assert net.ask(0, neighbour, request).endswith(b"parameters")
        # Each of these also says, in its metadata, that it is node 1.
        for credentials, asked, code in [
            (net.authority.node("2"), request, denied),
            (net.authority.watcher(), request, denied),
            (neighbour, wire.request(run_id("another"), Clock()), denied),
            (neighbour, bytes(5000), None),
            (foreign, request, unavailable),
            (None, request, unavailable),
        ]:
            with pytest.raises(grpc.RpcError) as refusal:
                net.ask(0, credentials, asked)
            assert code in (None, refusal.value.code())


def test_a_node_that_fell_behind_catches_up(network):
    net, passed = network(nx.complete_graph(4), rounds=80, round_grace=2), threading.Event()

    def lead(round):
        if round == 40:
            passed.set()
            wait_for(lambda: hosts[3].clock.round >= 40, 60)

    def doze(round):
        if round == 5:
            passed.wait(60)

    hosts = [FakeHost(node, doze if node == 3 else lead) for node in range(4)]
    futures = [net.start(host.node, host) for host in hosts]
    leader, _, _, sleeper = (future.result(120) for future in futures)
    assert list(leader.heard) == list(range(80))
    assert not sleeper.heard.keys() & range(7, 39)
    assert leader.heard[79] == {1: 79, 2: 79, 3: 79}


def test_out_of_step_a_node_uses_vectors_up_to_the_staleness(network):
    def lag(round):
        wait_for(lambda: fast.clock.round >= min(round + 5, 30), 60)
        time.sleep(0.05)  # in which the other could get too far ahead

    net, fast = network(nx.path_graph(2), rounds=30, staleness=4, faults=0), FakeHost(0)
    for future in [net.start(0, fast), net.start(1, FakeHost(1, lag))]:
        future.result(60)
    assert max(round - heard[1] for round, heard in fast.heard.items()) == 4


def test_a_round_has_a_deadline_and_a_node_alone_gives_up(network):
    # It gives up in the fourth round, unless the first three overrun by a second in all.
    net, host = network(nx.path_graph(2), round_timeout=1, join_timeout=3.99), FakeHost(0)
    with pytest.raises(LostError, match=r"cannot hear 1 of its 1 neighbours \(1: it is not reach"):
        net.start(0, host, joined=True).result(60)
    assert host.heard == {0: {}, 1: {}, 2: {}}


def test_only_the_watcher_of_this_run_can_follow_and_stop_it(network):
    net = network(nx.path_graph(2))
    addresses, credentials = {"0": net.addresses[0]}, net.authority.watcher()
    direct = net.open(0, progress=lambda: {"round": 7})
    with direct, Watcher("test", addresses, credentials) as watcher:
        waiting = net.pool.submit(direct.join, FakeHost(0))
        for run, holder in [("another", credentials), ("test", net.authority.node("1"))]:
            with Watcher(run, addresses, holder) as other:
                other.stop()
        wait_for(lambda: watcher.progress() == {"0": {"round": 7}}, 30)
        assert not direct.stop_asked
        watcher.stop()
        assert isinstance(waiting.exception(30), Stopped)


def test_a_stop_reaches_a_node_that_was_still_starting(network):
    net = network(nx.path_graph(2))
    Stopper("test", {"0": net.addresses[0]}, net.authority.watcher()).release()
    time.sleep(4)
    assert isinstance(net.start(0, FakeHost(0)).exception(60), Stopped)


def test_a_neighbour_that_is_always_late_loses_its_grace(network, monkeypatch):
    def late(requests, context):
        for request in requests:
            round = wire.read_request(RUN, request).round
            wait_for(lambda r=round: min(host.clock.round for host in hosts) > min(r, 29), 60)
            yield from answer(round)

    wasted, end_exchange = [], Link.end_exchange
    monkeypatch.setattr(
        Link,
        "end_exchange",
        lambda link: wasted.append(link.worth_waiting_for) or end_exchange(link),
    )
    net = network(nx.complete_graph(3), rounds=30, round_grace=0.2, round_timeout=2)
    hosts = [FakeHost(node, lambda round: time.sleep(0.1)) for node in (0, 1)]
    net.impersonate(2, late)
    futures = [net.start(host.node, host) for host in hosts]
    assert_in_step([future.result(60) for future in futures], others=[2], rounds=30)
    assert 1 <= sum(wasted) <= 2 * 6


def test_an_empty_answer_does_not_make_a_quorum(network):
    def empty(requests, context):
        for request in requests:
            yield from answer(wire.read_request(RUN, request).round, wire.bundle([[]]))

    net = network(nx.complete_graph(3), rounds=5, round_grace=0, round_timeout=3)
    net.impersonate(2, empty)
    futures = [net.start(0, FakeHost(0)), net.start(1, FakeHost(1, lambda round: time.sleep(0.1)))]
    assert_in_step([future.result(60) for future in futures], rounds=5)


def test_a_second_copy_of_a_node_cannot_share_its_port(network):
    net = network(nx.path_graph(2))
    with net.open(0), pytest.raises(ConfigError, match="Cannot listen on"), net.open(0):
        pass
