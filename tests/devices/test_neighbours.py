"""What a node does and says about neighbours that are dead, slow, misnamed or in another round."""

import socket
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from direct_network import FakeHost, Network, greeting_of, pose_as
from processes import wait_for

from bridge_flower import ConfigError, simulate
from bridge_flower.common import Clock
from bridge_flower.devices import notices
from bridge_flower.devices.addresses import where_to_listen
from bridge_flower.devices.direct.adoption import adopt
from bridge_flower.devices.direct.fetching import link
from bridge_flower.devices.direct.overlay import LostError
from bridge_flower.devices.direct.protocol import wire
from bridge_flower.devices.direct.protocol.transport import serve
from bridge_flower.devices.direct.serving.control import Greeting
from bridge_flower.devices.direct.watcher import Watcher
from bridge_flower.devices.trust import authority, identity
from bridge_flower.devices.trust.certs_folder import CertsFolder
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan

QUICK = {"round_timeout": 0.5, "round_grace": 0.2, "join_timeout": 3}


@pytest.fixture
def network():
    with ExitStack() as stack:
        yield lambda graph, **options: Network(graph, stack, **options)


@pytest.fixture
def names(monkeypatch):
    """Stands in for the system's resolver, which alone would know a `.local` name."""
    known, real = {}, socket.getaddrinfo

    def look_up(host, *arguments, **options):
        if host.endswith((".local", ".invalid")) and host not in known:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return real(known.get(host, host), *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return known


def readdress(net, node, host):
    """Tell a node's neighbours another host for it."""
    address = net.addresses[node].replace("127.0.0.1", host)
    for wiring in net.wirings:
        wiring.neighbours[:] = [
            replace(n, address=address) if n.name == str(node) else n for n in wiring.neighbours
        ]


def dies_in(round):
    def work(now):
        if now == round:
            raise RuntimeError("switched off")

    return work


def test_survivors_that_can_screen_finish_without_a_wait_in_every_round(network, caplog):
    # Waiting out the timeout in each round would take 160 s.
    net = network(nx.complete_graph(6), rounds=85, needed=3, round_timeout=2, round_grace=2)
    hosts = [FakeHost(node, dies_in(5 if node > 3 else -1)) for node in range(6)]
    futures = [net.start(host.node, host) for host in hosts]
    for future in futures[:4]:
        assert len(future.result(120).heard[84]) == 3
    assert "goes on without 2 of its 5 neighbours (4: it is not reachable; 5: it" in caplog.text


def test_a_run_starts_with_two_of_six_switched_off_and_names_them(network, caplog, monkeypatch):
    monkeypatch.setattr(link, "_TIME_TO_START", 0)
    net = network(nx.complete_graph(6), needed=3, **QUICK | {"round_timeout": 3})
    assert [len(host.heard[19]) for host in net.train(range(4))] == [3] * 4
    assert "Node 5 is not heard: it is not reachable" in caplog.text


@pytest.mark.parametrize("choice", ["stop", "continue"])
def test_a_node_that_cannot_screen_does_as_configured_and_says_so(network, caplog, choice):
    net = network(nx.complete_graph(4), rounds=200, needed=3, when_short=choice, **QUICK)
    host = FakeHost(0)
    error = net.start(0, host, joined=True).exception(60)
    assert isinstance(error, LostError) == (choice == "stop")
    assert (len(host.heard) == 200) == (choice == "continue")
    assert "short of neighbours: it needs 3 to screen, and cannot hear 3 of its 3" in caplog.text


def test_a_waiting_node_takes_no_step_until_it_can_screen(network, caplog):
    quick = QUICK | {"join_timeout": 0.5, "round_timeout": 2}
    net = network(nx.complete_graph(4), rounds=5, needed=3, when_short="wait", **quick)
    hosts = [FakeHost(node) for node in range(4)]
    futures = [net.start(host.node, host) for host in hosts[:3]]
    wait_for(lambda: caplog.text.count("keeps its model and waits") == 3, 60)
    time.sleep(1)
    assert [host.heard for host in hosts] == [{}] * 4
    futures.append(net.start(3, hosts[3]))
    assert {len(heard) for f in futures for heard in f.result(60).heard.values()} == {3}


def test_a_node_that_is_ahead_goes_back_and_is_heard_afresh(network):
    net = network(nx.complete_graph(4), rounds=300, round_timeout=4, round_grace=0.2)
    met = threading.Event()

    def work(round):
        time.sleep(0 if met.is_set() else 0.1)

    hosts = [FakeHost(node, work) for node in range(4)]
    hosts[3].clock = Clock(290)
    futures = [net.start(host.node, host) for host in hosts]
    wait_for(lambda: any(heard.get(3) == at for at, heard in [*hosts[0].heard.items()]), 60)
    assert max(host.clock.round for host in hosts) < 280
    met.set()
    assert [future.result(120).clock for future in futures] == [Clock(300)] * 4


def test_no_faulty_peer_drags_a_node_back(network):
    net, host = network(nx.complete_graph(4), rounds=100, **QUICK), FakeHost(0)
    for node, round in {1: 50, 2: 50, 3: 2}.items():
        pose_as(net, node, Greet=greeting_of(round))
    host.clock = Clock(50)
    assert isinstance(net.start(0, host).exception(60), LostError)
    assert host.clock == Clock(50)


@pytest.mark.parametrize("false_model", [1e6, -1e6])
def test_a_newcomer_takes_the_trimmed_mean_of_its_neighbours_models(false_model):
    host = make_plan(make_config({"nodes": 6, "topology": "complete", "byzantine": 0})).host([0])
    values = {1: 1, 2: 2, 3: false_model, 4: 6, 5: np.nan}
    packets = {node: np.full_like(host.like(), value) for node, value in values.items()}
    assert not adopt(host, {node: packets[node] for node in (1, 3, 5)}, b=1)
    assert not host.states[0]["w"].any()
    assert adopt(host, packets, b=1)
    assert set(host.states[0]["w"]) == {4 if false_model > 0 else 1.5}


def test_a_round_takes_at_least_the_interval(network):
    net, began = network(nx.path_graph(2), rounds=6, round_interval=0.2), time.monotonic()
    net.train(range(2))
    assert time.monotonic() - began >= 1


@pytest.mark.parametrize("key", [{"when_short": "wait"}, {"round_interval": 1.0}])
@pytest.mark.parametrize("overlay", ["relay", "direct"])
def test_a_simulation_refuses_the_keys_of_devices(key, overlay):
    with pytest.raises(ConfigError, match="for real devices"):
        simulate(**key, overlay=overlay)


def test_a_local_name_is_reached_also_after_it_moves(network, names):
    net, names["kitchen.local"] = network(nx.path_graph(2)), "127.0.0.2"
    readdress(net, 1, "kitchen.local")
    futures = [net.start(node, FakeHost(node)) for node in range(2)]
    time.sleep(1)
    names["kitchen.local"] = "127.0.0.1"
    assert futures[0].result(60).heard[19] == {1: 19}


def test_a_name_that_does_not_resolve_is_named(network, names):
    net = network(nx.path_graph(2), round_timeout=0.5, join_timeout=1)
    readdress(net, 1, "cellar.invalid")
    assert "1: its host name cellar.invalid does not resolve" in str(
        net.start(0, FakeHost(0)).exception(60)
    )


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("me.local:7000", "[::]:7000"),
        ("debian:7000", "[::]:7000"),
        ("unknown.local:7000", "[::]:7000"),
        ("localhost:7000", "localhost:7000"),
        ("127.0.1.1:7000", "127.0.1.1:7000"),
    ],
)
def test_a_devices_own_name_does_not_bind_it_to_loopback(names, address, expected):
    names["me.local"] = names["debian"] = "127.0.1.1"
    assert where_to_listen(address) == expected


def test_a_neighbours_wrong_clock_is_named(network, caplog):
    net = network(nx.path_graph(2))
    pose_as(net, 1, Greet=greeting_of(0, time=time.time() - 7200))
    with net.open(0):
        wait_for(lambda: "the clock of node 1 is 120 minutes behind ours" in caplog.text, 30)


def test_our_own_wrong_clock_is_named_and_is_worth_another_try(monkeypatch):
    list(authority.write_federation(Path("c"), ["0"], [], 100))

    class Reset(datetime):
        now = staticmethod(lambda zone: datetime(1970, 1, 1, tzinfo=UTC))

    monkeypatch.setattr(identity, "datetime", Reset)
    with pytest.raises(ConnectionError, match=r"clock says 1970-01-01 .* the clock is behind"):
        CertsFolder(Path("c/node-0"))


@pytest.mark.parametrize(("days", "warns"), [(20, True), (40, False)])
def test_a_certificate_warns_before_it_expires(days, warns, caplog):
    list(authority.write_federation(Path("c"), ["0"], [], days))
    CertsFolder(Path("c/node-0")).refresh()
    assert (f"expires on {datetime.now(UTC) + timedelta(days):%F}" in caplog.text) == warns


@pytest.mark.parametrize(
    ("credentials", "words"),
    [
        (lambda own: own.node("1", days=-0.5), "it has expired or the clock is ahead"),
        (lambda own: own.node("0"), "another node answers"),
        (lambda own: authority.Authority.new().node("1"), "from another authority"),
        (lambda own: None, "it is in plaintext"),
    ],
)
def test_a_failed_handshake_is_explained(network, credentials, words):
    net = network(nx.path_graph(2))
    net.stack.callback(serve(net.addresses[1], credentials(net.authority), {}, 1).stop, None)
    with Watcher("test", {"1": net.addresses[1]}, net.authority.watcher()) as watcher:
        wait_for(lambda: words in watcher.status({})["1"], 20)


@pytest.mark.parametrize("junk", [b"", b"[" * 60_000, b'{"round": -1}', b"\xff"], ids=len)
def test_a_malformed_greeting_or_status_harms_nobody(network, junk):
    net = network(nx.complete_graph(4), **QUICK | {"join_timeout": 60})
    pose_as(net, 3, **dict.fromkeys(["Greet", "Watch"], lambda *_: iter([junk])))
    assert [host.clock for host in net.train(range(3))] == [Clock(20)] * 3
    with Watcher("test", {"3": net.addresses[3]}, net.authority.watcher()) as watcher:
        wait_for(lambda: "malformed" in watcher.status({})["3"], 20)


def test_a_peers_keys_stay_one_printable_line():
    hostile = {"rounds": "9\nError: \x1b[2J" + "x" * 999}
    said = Greeting(run="", round=0, roster=0, time=0, settings=hostile, waits=[])
    assert said.differences({}).isprintable()
    assert len(said.differences({})) < 200


def test_a_flood_of_faults_does_not_fill_the_log(caplog, monkeypatch):
    log = notices.Notices()
    assert sum(log.warn(f"fault {number % 50}") for number in range(1000)) == 10
    monkeypatch.setattr(notices, "_PERIOD", 0)
    assert log.warn("fault 0")


def test_a_message_in_pieces_is_bounded():
    data = bytes(range(256)) * 200
    assert wire.joined(wire.pieces(data), len(data)) == data
    with pytest.raises(ValueError, match="too large"):
        wire.joined(iter(lambda: bytes(wire.MAX_REQUEST), None), 10**6)
