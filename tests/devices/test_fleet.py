"""Rosters and `bridge-flower fleet`, with real peers on threads, over mutual TLS."""

import json
import re
import shutil
from pathlib import Path

import grpc
import pytest
from peers import federation_fixture, fleet, members  # noqa: F401
from processes import wait_for
from repository import ROOT
from safetensors.numpy import load_file

from bridge_flower import ConfigError
from bridge_flower.common import Clock
from bridge_flower.devices.direct.fetching.greeter import offer
from bridge_flower.devices.direct.overlay import RemovedError, Stopped
from bridge_flower.devices.direct.protocol import wire
from bridge_flower.devices.direct.protocol.transport import Route, call, serve
from bridge_flower.devices.direct.wiring import run_id
from bridge_flower.devices.fleet.operator import Fleet
from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.devices.trust.authority import Authority, load_authority
from bridge_flower.devices.trust.certs_folder import CertsFolder
from bridge_flower.devices.trust.identity import Credentials, tls_name
from bridge_flower.devices.trust.roster import Roster

RELEASED = ROOT / "tests/released/0cf33df"


def test_a_newcomer_brings_its_own_roster_and_starts_from_its_neighbours_models(federation):
    peers = federation("abcd", byzantine="d", attack="sign-flip", learning_rate=0.02)
    peers.start("abcd")
    peers.await_round(60)
    assert "neighbours a, b, c, d" in fleet("add", "e", peers.addresses["e"], "--offline")
    peers.start("e")
    peers.await_hearing({"a": "bcde", "e": "abcd"})
    wait_for(lambda: len(peers.rows["e"]) > 2)

    untrained, first = peers.rows["e"][:2]
    assert first.round > 60
    assert untrained.accuracy < 0.2 < 0.8 < first.accuracy
    wait_for(lambda: peers.status()["a"].neighbours["e"].score is not None)
    assert [name for name, link in peers.status()["a"].neighbours.items() if link.suspect] == ["d"]

    peers.stop()  # the others now have the roster in their own `out` alone
    reached = peers.rows["a"][-1].round
    peers.start("abcde")
    peers.await_hearing({"a": "bcde"})
    wait_for(lambda: peers.rows["a"])
    assert peers.rows["a"][0].round >= reached


def test_a_removed_node_is_refused_by_all_though_only_one_was_told(federation, caplog):
    far_apart = [[u, v] for u in "abcdef" for v in "abcdef" if u < v and u + v not in ("ab", "cd")]
    peers = federation("abcdef", topology=None, edges=far_apart, round_grace=30, round_timeout=30)
    peers.start("abcdef")
    peers.await_round(5)
    stolen = Credentials.load(Path("f"))
    assert peers.ask("b", stolen)
    fleet("remove", "f", "--offline")
    assert "1 of 1 peers" in fleet("push", "--to", "a")

    assert isinstance(peers.runs["f"].exception(60), RemovedError)
    assert load_file(next(Path("runs").glob("*-node-f/models.safetensors")))["f"].any()
    peers.await_hearing({"a": "cde", "b": "cde", "c": "abe", "d": "abe", "e": "abcd"})
    rounds = list(map(int, re.findall(r"Round (\d+): roster 1 is in force", caplog.text)))
    assert len(rounds) == 5
    assert max(rounds) - min(rounds) <= 3
    for name in "abcde":
        for method in ("Greet", "Fetch", "Offer"):
            with pytest.raises(grpc.RpcError, match="removed from the federation"):
                peers.ask(name, stolen, method)


def test_a_replaced_certificate_can_neither_fetch_nor_serve(federation):
    peers = federation("abcde")
    stolen, run = Credentials.load(Path("certs/node-e")), Fleet.open(Path("f.toml"), "certs")
    run = run_id(run.federation.run)
    peers.start("abcd")

    def fetch(requests, context):
        for request in requests:
            yield from wire.frames(run, wire.read_request(run, request), wire.bundle([[b"x"]]))

    thief = serve(peers.addresses["e"], stolen, {"Fetch": fetch}, 9)
    peers.await_hearing({"a": "bcde"})
    with Route(peers.addresses["a"], tls_name("a"), stolen).channel() as channel:
        requests = (wire.request(run, Clock(round)) for round in (0, 10**6))
        open_stream = call(channel, "Fetch", requests, "", 60)
        assert next(open_stream)
        fleet("rotate", "e")
        # The roster's thread or the stream's own may be the first to end it.
        with pytest.raises(grpc.RpcError, match=r"CANCELLED|it has hung up"):
            next(open_stream)
    peers.await_hearing({"a": "bcd"})
    wait_for(lambda: "that was replaced" in peers.status()["a"].neighbours["e"].problem, 60)
    with pytest.raises(grpc.RpcError, match="a certificate that was replaced"):
        peers.ask("a", stolen)

    thief.stop(None).wait()
    peers.start("e")
    peers.await_hearing({"a": "bcde", "e": "abcd"})


def test_a_running_peer_takes_up_its_new_certificate_and_address(federation):
    peers = federation("abcde")
    peers.start("abcde")
    peers.await_round(3)
    fleet("rotate", "e", "--address", peers.addresses["g"], "--offline")
    shutil.copytree("certs/node-e", "e", dirs_exist_ok=True)
    fleet("rotate", "--watcher")
    wait_for(lambda: [said.roster for said in peers.status().values()] == [2] * 5, 60)
    peers.await_hearing({"a": "bcde", "e": "abcd"})
    assert members().addresses["e"] == peers.addresses["g"]
    with pytest.raises(grpc.RpcError, match="a certificate that was replaced"):
        peers.ask("a", Credentials.load(Path("certs/revoked/watcher-2")), "Watch")


def test_the_watcher_and_a_node_can_be_rekeyed_again_and_again(federation):
    peers = federation("abcd")
    fleet("rotate", "d", "--offline")
    peers.start("abcd")
    peers.await_hearing({"a": "bcd", "b": "acd", "c": "abd", "d": "abc"})
    for _ in range(2):
        assert "4 of 4 peers" in fleet("rotate", "--watcher")
    stolen = Credentials.load(Path("certs/revoked/watcher-3"))
    for method, request in ("Watch", b""), ("Offer", Path("certs/roster.json").read_bytes()):
        with pytest.raises(grpc.RpcError, match="a certificate that was replaced"):
            peers.ask("a", stolen, method, request)

    fleet("rotate", "d", "--offline")
    shutil.copytree("certs/node-d", "d", dirs_exist_ok=True)
    wait_for(lambda: [said.roster for said in peers.status().values()] == [4] * 4, 60)
    peers.await_hearing({"a": "bcd", "d": "abc"})


def test_a_removed_node_brings_the_roster_that_admits_it_again(federation):
    peers = federation("abcde")
    fleet("remove", "e", "--offline")
    shutil.copy("certs/roster.json", "certs/node-a")
    peers.start("abcd")
    wait_for(lambda: [said.roster for said in peers.status().values()] == [1] * 4, 60)
    fleet("add", "e", peers.addresses["e"], "--offline")
    peers.start("e")
    peers.await_hearing({"a": "bcde", "e": "abcd"})


def test_a_node_that_was_edited_out_of_the_file_can_still_be_revoked(federation):
    federation("abcde").write("abcd")
    fleet("remove", "e", "--offline")
    assert Fleet.open(Path("f.toml"), "certs").roster.has_removed("e")
    assert "no node 'e'" in fleet("remove", "e", "--offline", code=2)


def test_a_wrong_clock_keeps_a_new_certificate_out_but_not_a_roster(
    federation, monkeypatch, caplog
):
    federation("abcd")
    monkeypatch.setattr("bridge_flower.devices.trust.certs_folder._LOOK_EVERY", 0)
    folder = CertsFolder(Path(shutil.copytree("certs/node-a", "a")))
    fleet("rotate", "a", "--offline")
    shutil.copytree("certs/node-a", "a", dirs_exist_ok=True)
    with monkeypatch.context() as patch:
        patch.setattr(
            "bridge_flower.devices.trust.identity.time_problem", lambda _: "clock is behind"
        )
        folder.refresh()
    assert "clock is behind" in caplog.text
    assert folder.roster.objection_to(folder.credentials.names)
    folder.refresh()
    assert not folder.roster.objection_to(folder.credentials.names)


def test_a_newcomer_with_too_few_neighbours_to_trim_takes_no_liars_model(federation):
    keys = {"algorithm": "ios", "byzantine": "b", "attack": "uniform", "attack_scale": 1e6}
    peers = federation("abc", when_short="continue", **keys)
    peers.start("ab")
    peers.await_hearing({"a": "b", "b": "a"})  # nobody follows peers that have only run alone
    peers.await_round(15)
    peers.write("abc", when_short="continue", round_timeout=60, **keys)
    peers.start("c")  # which now waits until it hears both
    wait_for(lambda: len(peers.rows["c"]) > 2, 60)
    assert peers.rows["c"][1].round > 15
    assert peers.rows["c"][1].loss < 100


def test_an_older_or_forged_roster_changes_nothing(federation, monkeypatch):
    monkeypatch.setattr("bridge_flower.devices.direct.serving.control._PAUSE_AFTER_BAD_ROSTER", 0)
    peers = federation("abcde")
    fleet("add", "f", peers.addresses["f"], "--offline")
    older = Path("certs/roster.json").read_bytes()
    fleet("remove", "f", "--offline")
    peers.start("a")
    wait_for(peers.status)
    fleet("push")
    newest = json.loads(Path("certs/roster.json").read_text())
    edited = newest | {"roster": newest["roster"].replace('"version":2', '"version":9')}
    foreign = Roster(version=9).signed(Authority.new().key)
    with Route(
        peers.addresses["a"], tls_name("a"), Credentials.load(Path("certs/node-b"))
    ).channel() as insider:
        assert offer(insider, "", older, 30) == 2
        for data in (json.dumps(edited).encode(), foreign, b"[" * 50_000):
            with pytest.raises(grpc.RpcError, match="refused a roster: it is"):
                offer(insider, "", data, 30)
        monkeypatch.setattr(
            "bridge_flower.devices.direct.serving.control._PAUSE_AFTER_BAD_ROSTER", 600
        )
        for data, words in (foreign, "not signed"), (older, "so soon after a bad one"):
            with pytest.raises(grpc.RpcError, match=words):
                offer(insider, "", data, 30)
    assert sorted(peers.status()["a"].neighbours) == list("bcde")

    Path("a/roster.json").write_bytes(older)
    assert CertsFolder(Path("a"), Path("runs")).roster.version == 2

    for lost in ("certs/roster.json", "certs/watcher/roster.json"):  # as from an old backup
        Path(lost).write_bytes(older)
    assert "Signed roster 3" in fleet("unlink", "a", "b")
    assert "f" not in members().present


def test_a_latecomer_finishes_with_peers_that_were_started_again(federation):
    peers = federation("abcde", rounds=40, round_interval=None, join_timeout=60)
    peers.start("abcd")
    results = {name: run.result(60) for name, run in peers.runs.items()}
    peers.start("abc", stay=True)
    wait_for(lambda: [said.state for said in peers.status().values()] == ["finished"] * 3)
    peers.start("e")
    late = peers.runs["e"].result(60).summary
    assert (late["status"], late["unscreened"]) == ("completed", 0)
    assert late["accuracy"]["mean"] > results["a"].summary["accuracy"]["mean"] - 0.03
    assert not peers.runs["a"].done()
    peers.stop()
    assert peers.runs["a"].result().summary == results["a"].summary


def test_two_federation_files_that_differ_are_told_apart_by_key(federation, caplog):
    peers = federation("abcd")
    peers.write("abcd", "other.toml", batch_size=7)
    peers.start("a")
    peers.start("b", "other.toml")
    words = "its federation file differs: batch-size is 7 there and the default here"
    wait_for(lambda: f"Node b is not heard: {words}" in caplog.text, 60)
    assert Fleet.open(Path("f.toml"), "certs").status()["b"] == words
    peers.stop()
    assert isinstance(peers.runs["a"].exception(), Stopped)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("remove a", "needs 3 neighbours at each node, and this would leave b with 2, c with 2"),
        ("unlink a b", "would leave a with 2, b with 2"),
        ("add e h:1 --neighbour a", "would leave e with 1"),
        ("add e h:1 --neighbour z", "no node 'z'"),
        ("add a h:1", "a member already"),
        ("add e nowhere", "host:port"),
        ("link a b", "already hears"),
        ("link a a", "two different"),
        ("rotate z", "no node 'z'"),
        ("rotate", "Name one node"),
        ("remove a --certs elsewhere", "is missing"),
    ],
)
def test_a_bad_change_is_refused_and_writes_nothing(federation, arguments, words):
    federation("abcd")
    before = sorted(Path().rglob("*"))
    assert words in fleet(*arguments.split(), "--offline", code=2)
    assert sorted(Path().rglob("*")) == before


def test_a_change_may_not_split_the_graph(federation):
    federation("abc", topology=None, edges=[["a", "b"], ["b", "c"]], algorithm="dgd", b=None)
    fleet("add", "d", "h:1", "--neighbour", "c", "--offline")
    assert "not connected" in fleet("unlink", "b", "c", "--offline", code=2)


def test_a_removed_name_comes_back_only_with_a_new_certificate(federation):
    peers = federation("abcde")
    old = Credentials.load(Path("certs/node-e"))
    fleet("remove", "e", "--offline")
    assert "e was removed" in fleet("show")
    fleet("add", "e", peers.addresses["e"], "--offline")
    new = CertsFolder(Path("certs/node-e"))
    assert [bool(new.roster.objection_to(c.names)) for c in (old, new.credentials)] == [True, False]


def test_an_edited_file_comes_before_the_roster_but_revives_nobody(federation):
    peers = federation("abcde")
    fleet("add", "f", peers.addresses["f"], "--offline")
    fleet("remove", "e", "--offline")
    peers.addresses["a"] = "moved:1"
    peers.write("abcde")
    assert (list(members().present), members().addresses["a"]) == (list("abcdf"), "moved:1")
    peers.write("abcdeg")
    assert list(members().present) == list("abcdg")
    shutil.copy("certs/roster.json", "certs/node-e")
    with pytest.raises(RemovedError):
        Peer.open(Path("f.toml"), DeviceSettings(certs="certs/node-e"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[:-9], "damaged"),
        (lambda text: text.replace('"format": 1', '"format": 3'), "newer format"),
        (lambda text: text + " " * 2**24, "larger than 16 MiB"),
    ],
)
def test_an_unusable_roster_file_is_an_error_and_never_an_empty_roster(federation, change, words):
    federation("abcde")
    text = Roster(version=1).signed(load_authority(Path("certs/authority")).key).decode()
    Path("certs/node-a/roster.json").write_text(change(text))
    with pytest.raises(ConfigError, match=words):
        CertsFolder(Path("certs/node-a"))


def test_a_released_authority_signs_rosters_for_its_released_certificates():
    shutil.copytree(RELEASED / "certs", "certs")
    shutil.copy(RELEASED / "federation.toml", "f.toml")
    fleet("add", "4", "127.0.0.1:1", "--offline")
    fleet("remove", "3", "--offline")
    folder = CertsFolder(Path("certs/node-0"))
    folder.accept(Path("certs/roster.json").read_bytes())
    revoked = [
        folder.roster.objection_to(Credentials.load(Path(f"certs/node-{n}")).names) for n in "0123"
    ]
    assert list(map(bool, revoked)) == [False, False, False, True]


def test_status_reaches_a_fleet_that_keeps_the_defaults_that_it_began_with(federation):
    peers = federation("abcd", algorithm=None, format=2)
    peers.start("abcd")
    peers.await_round(2)
    shutil.copy("f.toml", "begun.toml")
    peers.write("abcd", algorithm=None)  # as the operator has it, with no format
    assert peers.status().keys() == set("abcd")
