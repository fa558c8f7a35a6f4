"""A revocation outlives a restored authority, a wiped folder and a power cut."""

import json
import os
import random
import shutil
from pathlib import Path

import grpc
import pytest
from peers import cli, federation_fixture, fleet  # noqa: F401
from processes import wait_for
from repository import TESTS

from bridge_flower.devices.fleet.federation_file import read_federation
from bridge_flower.devices.trust.authority import load_authority
from bridge_flower.devices.trust.certs_folder import CertsFolder
from bridge_flower.devices.trust.identity import Credentials
from bridge_flower.devices.trust.roster import Roster

RELEASED = TESTS / "released/d60b4b4"


def change(*arguments):
    fleet(*arguments, "--offline")
    return Path("certs/roster.json").read_bytes()


def back_up():
    shutil.rmtree("backup", ignore_errors=True)
    shutil.copytree("certs", "backup")


def restore():
    shutil.rmtree("certs")
    shutil.copytree("backup", "certs")


def names(node):
    return Credentials.load(Path(f"certs/node-{node}")).names


def holding(*rosters):
    folder = CertsFolder(Path("untouched"))
    for data in rosters:
        folder.accept(data)
    return folder


def test_running_peers_enforce_a_second_roster_with_the_same_number(federation):
    peers = federation("abcdef")
    stolen = [Credentials.load(Path(f"certs/node-{name}")) for name in "ef"]
    back_up()
    peers.start("abcde")
    peers.await_round(1)
    fleet("remove", "f")
    restore()
    change("remove", "e")
    fleet("push", "--to", "a")

    def neighbours():
        return {name: len(said.neighbours) for name, said in peers.status().items()}

    peers.await_hearing({"a": "bcd"})
    wait_for(lambda: neighbours() == dict.fromkeys("abcd", 3), 60)
    for name in "abcd":
        for credentials in stolen:
            with pytest.raises(grpc.RpcError, match="removed from the federation"):
                peers.ask(name, credentials)

    assert "Signed roster 2" in fleet("rotate", "--watcher")
    assert not json.loads(Path("certs/roster.json").read_text())["others"]
    assert "e was removed\nf was removed" in fleet("show")


@pytest.mark.parametrize("seed", range(4))
def test_no_revoked_key_is_accepted_however_the_authority_is_restored(federation, seed):
    """The oracle is the operator's own list of every key that a command has revoked."""
    federation("abcdef", algorithm="dgd", b=None)
    shutil.copytree("certs/node-a", "untouched")
    rng, rosters, revoked = random.Random(seed), [], []
    issued, gone = {node: [names(node)] for node in "cdef"}, set()
    back_up()
    for _ in range(12):
        rng.choice([back_up, restore, restore, lambda: None])()
        node = rng.choice("cdef")
        absent = f"{node} was removed" in fleet("show")
        verb = "add" if absent else rng.choice(["remove", "rotate", "rotate"])
        rosters.append(change(verb, node, *[f"h:{ord(node)}"] * absent))
        revoked += issued[node]
        issued[node] = [names(node)] * (verb != "remove")
        gone = {"add": gone - {node}, "remove": gone | {node}, "rotate": gone}[verb]

    for _ in range(3):
        roster = holding(*rng.sample(rosters, len(rosters))).roster
        assert all(map(roster.objection_to, revoked))
        assert set(read_federation(Path("f.toml")).members(roster).present) == {*"abcdef"} - gone
        assert not any(roster.objection_to(issued[node][0]) for node in issued.keys() - gone)


def test_newcomers_of_a_lost_roster_and_of_its_successor_both_stay(federation):
    federation("abcde")
    shutil.copytree("certs/node-a", "untouched")
    back_up()
    lost = change("add", "f", "h:1")
    restore()
    later = [change("add", "g", "h:2"), change("remove", "e")]
    members = read_federation(Path("f.toml")).members(holding(lost, *later).roster)
    assert sorted(members.present) == list("abcdfg")
    assert sorted(sender for sender, receiver in members.edges if receiver == "f") == list("abcd")


def test_a_rosters_own_past_cannot_be_replayed_against_it(federation):
    federation("abcde")
    shutil.copytree("certs/node-a", "untouched")
    past = [change("remove", "e"), change("add", "e", "h:1"), change("rotate", "e")]
    folder = holding(*reversed(past))
    assert not folder.roster.objection_to(names("e"))
    assert folder.signed.data == past[-1]


def test_rosters_without_times_are_joined_too():
    shutil.copytree(RELEASED / "certs", "certs")
    shutil.copytree("certs/node-0", "untouched")
    released = json.loads(json.loads(Path("certs/roster.json").read_text())["roster"])
    key, version = load_authority(Path("certs/authority")).key, released["version"]
    one = Roster(version=version, certificates={"1": "", "2": "k1"}).signed(key)
    other = Roster(version=version, certificates={"3": "", "2": "k2"}).signed(key)
    unaware = Roster(version=version + 1).signed(key)
    roster = holding(one, other, unaware).roster
    assert [roster.has_removed(node) for node in "013"] == [False, True, True]
    assert all(roster.objection_to([*names("2"), key]) for key in ("k1", "k2"))
    assert released["certificates"].items() <= roster.certificates.items()


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.parametrize("wiped", ["runs", "a"])
def test_a_revocation_outlives_either_of_a_peers_folders(federation, monkeypatch, wiped, writable):
    federation("abcde")
    shutil.copytree("certs/node-a", "a")
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("state").absolute()))
    monkeypatch.setattr(os, "access", lambda path, mode: writable or mode != os.W_OK)
    CertsFolder(Path("a"), Path("runs")).accept(change("remove", "e"))
    assert Path("a/rosters").exists() <= writable
    shutil.rmtree(wiped)
    shutil.copytree("certs/node-a", "a", dirs_exist_ok=True)
    assert CertsFolder(Path("a"), Path("runs")).roster.has_removed("e")


def test_status_says_when_a_peer_cannot_keep_its_roster(federation):
    peers = federation("abcde")
    Path("certs/node-a/rosters").touch()
    peers.start("a")
    wait_for(peers.status)
    fleet("remove", "e")
    assert "a has a storage problem: cannot write the roster" in cli("status", "f.toml", code=4)


def test_keys_and_rosters_outlive_a_power_cut(federation, monkeypatch):
    """A disk keeps a file's bytes, and a folder's names, as they were when it was last synced."""

    def contents(path):
        if path.is_dir():
            return {child.name: child.stat().st_ino for child in path.iterdir()}
        return path.read_bytes()

    def fsync(descriptor):
        number = os.fstat(descriptor).st_ino
        [path] = [path for path in [Path(), *Path().rglob("*")] if path.stat().st_ino == number]
        disk[number] = contents(path)

    def unsynced(*folders):
        paths = [path for folder in folders for path in [Path(folder), *Path(folder).rglob("*")]]
        return [path for path in paths if disk.get(path.stat().st_ino) != contents(path)]

    disk = {}
    monkeypatch.setattr(os, "fsync", fsync)
    federation("abcde")
    assert unsynced("certs") == []
    assert "certs" in disk[Path().stat().st_ino]
    for arguments in ("rotate a", "add f h:1", "rotate --watcher", "remove e"):
        data = change(*arguments.split())
        assert unsynced("certs") == []
    CertsFolder(Path("certs/node-b"), Path("runs/deep")).accept(data)
    assert unsynced("certs", "runs") == []
