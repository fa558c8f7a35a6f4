"""Peers that come back, or come new: after a cut, after diverging, or with the wrong things."""

import gc
import queue
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import grpc
import networkx as nx
import numpy as np
import pytest
from direct_network import RUN, FakeHost, Network, greeting_of, pose_as
from peers import cli, federation_fixture, fleet  # noqa: F401
from processes import wait_for

from bridge_flower import ConfigError
from bridge_flower.common import Clock
from bridge_flower.devices.direct.fetching.greeter import Greeter
from bridge_flower.devices.direct.fetching.link import Link
from bridge_flower.devices.direct.own_end import Standing
from bridge_flower.devices.direct.protocol.transport import Route, call
from bridge_flower.devices.direct.protocol.wire import Answer, request
from bridge_flower.devices.direct.serving.control import Greeting
from bridge_flower.devices.direct.watcher import Watcher
from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local.recorder import warmed_up_host
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.devices.trust.identity import tls_name
from bridge_flower.runtime.host import Host

CONTINUE = {"when_short": "continue", "round_timeout": 1, "round_grace": 0.3, "needed": 3}
FAR = 10**6


@pytest.fixture
def network():
    """Its runs have no end, and are stopped after the test."""

    def make(nodes, **options):
        net = Network(nx.complete_graph(nodes), stack, rounds=10**9, **CONTINUE | options)
        addresses = {str(node): address for node, address in enumerate(net.addresses)}
        stack.callback(
            stack.enter_context(Watcher("test", addresses, net.authority.watcher())).stop
        )
        return net

    with ExitStack() as stack:
        yield make


@pytest.fixture
def cut_off(monkeypatch):
    """The names in this set can reach only each other."""
    names, hold, greet = set(), Link._hold, Greeter._greet

    def apart(own, other):
        return (own in map(tls_name, set(names))) != (other in names)

    def lossy_hold(link, *arguments):
        if apart(tls_name(link._own.name), link.neighbour.name):
            raise OSError
        hold(link, *arguments)

    monkeypatch.setattr(Link, "_hold", lossy_hold)
    monkeypatch.setattr(
        Greeter, "_greet", lambda g, s: None if apart(g._own, g._name) else greet(g, s)
    )
    return names


def paced(nodes):
    return [FakeHost(node, lambda round: time.sleep(0.05)) for node in nodes]


def hears_in_step(host, others):
    round, heard = next(reversed(dict(host.heard).items()), (0, {}))
    return all(heard.get(other) == round for other in others)


def skipped(host):
    return max(np.diff([0, *dict(host.heard)]))


@pytest.mark.parametrize(
    ("nodes", "racers", "needed"),
    [(6, 2, 3), (5, 2, 3), (7, 3, 2)],
    ids=["too few to screen", "the majority is short too", "enough to screen"],
)
def test_peers_that_were_cut_off_come_back_to_the_majoritys_round(
    network, cut_off, nodes, racers, needed
):
    net, hosts, racing = network(nodes, needed=needed), paced(range(nodes)), threading.Event()
    for host in hosts[:racers]:
        host.work = lambda round: time.sleep(0.001 if racing.is_set() else 0.05)
    for host in hosts:
        net.start(host.node, host)
    wait_for(lambda: all(len(host.heard) > 2 for host in hosts), 60)
    cut_off.update(map(str, range(racers)))
    wait_for(lambda: all(0 not in [*host.heard.values()][-1] for host in hosts[racers:]), 60)
    racing.set()
    wait_for(lambda: min(h.clock.round for h in hosts[:racers]) > hosts[-1].clock.round + 100, 60)
    racing.clear()
    cut_off.clear()
    wait_for(lambda: hears_in_step(hosts[-1], range(racers)), 90)
    assert max(map(skipped, hosts[racers:])) < 20


def test_streams_that_were_broken_off_keep_no_caller_out(network):
    net, [host] = network(2, join_timeout=1), paced([0])
    net.start(0, host)
    wait_for(lambda: host.heard, 60)
    route = Route(net.addresses[0], tls_name("0"), net.authority.node("1"))
    gc.disable()  # in a peer that has run for long, a full collection may be days away
    try:
        with route.channel() as channel:
            for _ in range(12):
                requests = queue.SimpleQueue()
                requests.put(request(RUN, host.clock))
                stream = call(channel, "Fetch", iter(requests.get, b""), tls_name("1"), 30)
                assert next(stream)
                stream.cancel()
                requests.put(b"")
                with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
                    next(call(channel, "Fetch", iter([b"junk"]), tls_name("1"), 30))
                time.sleep(0.1)
    finally:
        gc.enable()


def link_holding(net, round, now):
    """Return a link of the majority's, whose packet of `round` came five seconds ago."""
    own = net.open(2)._own
    own.standing = Standing.WITH_MOST
    link = Link(own, net.wirings[2].neighbours[0], "", None)
    link.want(Clock(now), Clock(now))
    link.held, link._held_at = Answer(Clock(round), b""), time.monotonic() - 5
    return link


def greet(link, round, standing, ago):
    text = next(greeting_of(round, standing=standing)(None, None))
    link._learn(Greeting.model_validate_json(text), time.monotonic() - ago)


@pytest.mark.parametrize(("standing", "leads"), [(Standing.WITH_FEW, False), (3, True)])
def test_a_packet_from_far_ahead_counts_only_after_a_new_greeting(network, standing, leads):
    link = link_holding(network(5), 119, now=18)
    greet(link, 17, Standing.SCREENING, ago=9)
    assert not link.fresh
    greet(link, 120, standing, ago=1)
    assert link.fresh == leads


def test_a_racers_old_packet_is_not_used_once_the_majority_comes_near_its_round(network):
    link = link_holding(network(5), 119, now=111)
    greet(link, 212, Standing.WITH_FEW, ago=1)
    assert not link.fresh
    link._held_at = time.monotonic()  # a packet since that greeting shows that it has come back
    assert link.fresh


def test_peers_that_are_started_again_far_ahead_do_not_lead_either(network):
    net, majority, racers = network(6, join_timeout=1), paced(range(4)), paced([4, 5])
    for host in majority:
        net.start(host.node, host)
    wait_for(lambda: all(len(host.heard) > 2 for host in majority), 60)
    for host in racers:
        host.clock = Clock(FAR)
        net.start(host.node, host)
    wait_for(lambda: hears_in_step(majority[0], [4, 5]), 90)
    assert max(host.clock.round for host in majority + racers) < FAR


def test_peers_that_began_alone_do_not_use_up_the_others_rounds(network):
    net, early, late = network(6, join_timeout=2), paced([0, 1]), paced(range(2, 6))
    for host in early:
        host.work = lambda round: time.sleep(0.001 if round < 300 and not late[0].heard else 0.05)
        net.start(host.node, host)
    wait_for(lambda: min(host.clock.round for host in early) > 300, 60)
    for host in late:
        net.start(host.node, host)
    wait_for(lambda: hears_in_step(late[0], [0, 1]), 90)
    assert max(map(skipped, late)) < 20


def test_a_majority_that_was_switched_off_follows_those_who_trained_on(network):
    net, kept_on, back = network(5, needed=1, join_timeout=30), paced([0, 1]), paced([2, 3, 4])
    for host in kept_on + back:
        host.clock = Clock(FAR if host in kept_on else 50)
    for host in kept_on:
        net.start(host.node, host)
    wait_for(lambda: all(host.heard for host in kept_on), 60)
    for host in back:
        wiring = net.wirings[host.node]
        net.wirings[host.node] = replace(wiring, policy=replace(wiring.policy, round_timeout=60))
        net.start(host.node, host)
    wait_for(lambda: all(hears_in_step(host, [0, 1]) for host in back), 90)
    assert min(host.clock.round for host in kept_on + back) >= FAR


def test_one_liar_cannot_choose_the_round_to_go_back_to(network):
    net, [host] = network(6, when_short="stop"), paced([0])
    for node, round in {1: 500, 2: 3}.items():
        pose_as(net, node, Greet=greeting_of(round, standing=3))
    host.clock = Clock(FAR)
    net.start(0, host)
    wait_for(lambda: host.clock.round < FAR, 60)
    assert host.clock.round >= 500


def own_data(names, features=64):
    for number, name in enumerate(names):
        y = np.arange(100) % 10
        x = np.random.default_rng(number).normal(size=(100, features)) + 4 * np.eye(10, features)[y]
        np.savez(f"{name}.npz", x=x, y=y)


def test_a_peer_that_has_diverged_starts_again_from_its_neighbours_models(federation, monkeypatch):
    def spoil(host, remote):
        step(host, remote)
        if 4 in host.states and host.clock.round >= 30 and not spoilt:
            host.states[4]["w"] = host.states[4]["w"] * -1e4  # not yet enough to be noticed

    step, spoilt = Host.step, False
    monkeypatch.setattr(Host, "step", spoil)
    monkeypatch.setattr("bridge_flower.runtime.results.outcome.DIVERGENCE", 1e5)
    peers = federation("abcde", algorithm="bridge-m", learning_rate=0.02)
    peers.start("abcde")
    assert peers.runs["e"].result(90).summary["status"] == "diverged"
    spoilt = True
    peers.write("abcde", algorithm="bridge-m", learning_rate=0.02, round_grace=60)
    peers.start("e")
    wait_for(lambda: peers.runs["e"].done() or len(peers.rows["e"]) > 2, 60)
    assert peers.rows["e"][0].accuracy > 0.8
    peers.await_hearing({"a": "bcde"})


@pytest.mark.parametrize("features", [64, 20], ids=["the digits' size", "another size"])
def test_a_newcomer_needs_its_own_data_where_the_members_have_theirs(federation, features):
    own_data("abcde", features)
    peers = federation("abcd", learning_rate=0.02)
    # The digits need a kernel of their own, and beside four busy threads it compiles for a minute.
    warmed_up_host(Peer.open(Path("f.toml"), DeviceSettings(certs="certs/node-a", out="x")).plan)
    peers.start("abcd", data="{}.npz")
    peers.await_round(2)
    fleet("add", "e", peers.addresses["e"])
    peers.write("abcd", learning_rate=0.02, round_grace=60)  # e hears everyone out
    peers.start("e")
    with pytest.raises(ConfigError, match=r"have their own data, and this one was given none"):
        peers.runs["e"].result(30)
    assert not any(row.round for row in peers.rows["e"])

    peers.start("e", data="{}.npz")
    wait_for(lambda: len(peers.rows["e"]) > 2, 60)
    peers.stop()
    with pytest.raises(ConfigError, match="has learnt from this device's own data"):
        peers.start("e")


def test_one_liar_cannot_keep_a_newcomer_out_by_its_claims(federation):
    own_data("d", features=20)
    peers = federation("abcde", learning_rate=0.02)
    peers.start("d", data="{}.npz")
    peers.start("abce")
    with pytest.raises(ConfigError, match="have another size than this one's"):
        peers.runs["d"].result(30)
    peers.await_round(3)
    assert [name for name, run in peers.runs.items() if run.done()] == ["d"]


def test_a_peer_whose_copy_of_the_dataset_reads_otherwise_refuses_to_start(federation):
    def write(shift):
        rows = (f"{row % 7 + shift},{row % 5},{'ab'[row % 2]}\n" for row in range(80))
        Path("table.csv").write_text("x,z,label\n" + "".join(rows))

    write(shift=0)
    peers = federation("abcde", dataset="table.csv", label="label")
    peers.start("abcd")
    write(shift=100)
    peers.start("e")
    with pytest.raises(ConfigError, match="read other columns, classes or means"):
        peers.runs["e"].result(60)
    peers.await_round(2)


def test_peers_whose_frozen_bases_differ_refuse_each_other(federation, monkeypatch, caplog):
    peers = federation("abcde", task="drawn_base:task", round_timeout=0.5)
    peers.start("abcd")
    monkeypatch.setattr("drawn_base.seed", 1)
    peers.start("e")
    words = "is not heard: it refused a node with another frozen base"
    wait_for(lambda: f"Node e {words}" in caplog.text and f"Node a {words}" in caplog.text, 60)
    peers.await_hearing({"a": "bcd", "e": ""})
    words = words.replace("heard", "heard by a, b, c, d")
    wait_for(lambda: f"Node e {words}" in cli("status", "f.toml", code=4), 60)
