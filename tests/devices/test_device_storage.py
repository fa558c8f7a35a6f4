"""A device never loses its model: not to an edit, a way out, damage or a full disk."""

import logging
import re
import resource
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pytest
import tomli_w
import torch
from repository import TESTS
from safetensors.numpy import load_file

from bridge_flower import ConfigError, load_model
from bridge_flower.algorithms import Algorithm
from bridge_flower.common import Clock, StorageError
from bridge_flower.devices.fleet.federation_file import read_federation
from bridge_flower.devices.local import folder as device_folder
from bridge_flower.devices.local.continuation import latest_folder, peer_folder
from bridge_flower.devices.local.recorder import DeviceRecorder
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.runtime.loop import Overlay, run_rounds
from bridge_flower.runtime.results import recorder as recorder_module
from bridge_flower.runtime.results.checkpoint import find_checkpoint
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.topology.graph import Topology

RELEASED = TESTS / "released" / "0cf33df"
KEYS = {"run": "f", "topology": "complete", "b": 1, "classes": 3, "model": "softmax", "rounds": 20}
KEYS |= {"momentum": 0.5, "eval-every": 2, "checkpoint-every": 5, "learning-rate": 0.05}
KEYS |= {"algorithm": "bridge-t"}


@pytest.fixture(autouse=True)
def _setting(caplog):
    caplog.set_level(logging.INFO, "flwr.bridge.peer")
    write_data()


def write_data(samples=60, features=4):
    y = np.arange(samples) % 3
    x = np.random.default_rng(0).normal(size=(samples, features)) + 2 * np.eye(features)[y]
    np.savez("data.npz", x=x, y=y)


def write_federation(members="abcde", **changes):
    keys = KEYS | {key.replace("_", "-"): value for key, value in changes.items()}
    addresses = {name: f"127.0.0.1:{7000 + ord(name)}" for name in members}
    Path("f.toml").write_text(tomli_w.dumps(keys | {"addresses": addresses}))


class Echo(Overlay):
    """Neighbours that each send the node's own vector, shifted by the letter of their name."""

    def __init__(self, peer, events):
        self.peer, self.events = peer, events

    def join(self, host):
        self.peer.first = host.snapshot()

    def exchange(self, host):
        self.happen(host.clock.round)
        [own] = host.neighbourhoods.values()
        names = self.peer.recorder.plan.topology.names
        return {n: host.like() + 1e-3 * (ord(str(names[n])) % 8) ** 2 for n in own.senders.tolist()}

    def leave(self, host):
        self.peer.left = host.snapshot()
        self.happen("leave")

    def happen(self, when):
        event = self.events.pop(when, lambda peer: None)
        if isinstance(event, BaseException):
            raise event
        event(self.peer)


def start(node="c", file="f.toml", data="data.npz", out="runs"):
    """Set a peer up as the command does."""
    settings = DeviceSettings(data=data, out=out)
    shared = read_federation(Path(file), lambda run: latest_folder(settings, run, node))
    plan = settings.own_plan(shared.plan, list(map(str, shared.plan.topology.names)).index(node))
    folder = RunFolder(peer_folder(settings, shared.run, node, plan).path)
    recorder = DeviceRecorder(plan, folder, lambda row: None)
    return SimpleNamespace(plan=plan, folder=folder, recorder=recorder, host=plan.host(plan.nodes))


def run(events=(), peer=None):
    peer = peer or start()
    run_rounds(peer.host, Echo(peer, dict(events)), peer.recorder)
    return peer


def stopped(at=13, events=(), peer=None, error=KeyboardInterrupt):
    peer = peer or start()
    with pytest.raises(error):
        run(dict(events) | {at: error()}, peer)
    return peer


def state(holder):
    [only] = holder.states.values()
    return only


def stored_model(peer):
    [w] = load_file(peer.folder.path / "models.safetensors").values()
    return w


def files(path="runs"):
    paths = filter(Path.is_file, Path(path).rglob("*"))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def rounds(peer):
    return [row.round for row in peer.folder.rows()]


# Edits


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"members": "zabcde"}, "nodes (from 5 to 6), the graph"),
        ({"members": "cdea"}, "the graph"),
        ({"b": 0}, "b (from 1 to 0)"),
        ({"rounds": 15}, "rounds (from 20 to 15)"),
        ({"learning_rate": 0.01, "batch_size": 4, "schedule": "constant"}, "learning-rate (from"),
        ({"samples": 61}, "this node's data"),
    ],
)
def test_an_edited_run_keeps_its_folder_model_round_and_momentum(edit, named, caplog):
    write_federation()
    before = stopped()
    write_data(edit.get("samples", 60))
    write_federation(**{key: value for key, value in edit.items() if key != "samples"})
    after = run()

    assert (after.folder, after.first.clock) == (before.folder, Clock(13))
    np.testing.assert_equal(state(after.first), state(before.host))
    assert named in caplog.text.partition("Changed: ")[2]
    assert after.folder.summary()["identity"] == after.plan.identity | {"node": "c"}
    assert f"b = {after.plan.config.b}\n" in (after.folder.path / "config.toml").read_text()


@pytest.mark.parametrize("checkpoint_every", [5, 0])
def test_a_finished_run_with_more_rounds_ends_as_the_longer_run_does(checkpoint_every):
    keys = {"checkpoint_every": checkpoint_every, "momentum": 0.5 if checkpoint_every else 0.0}
    write_federation(rounds=12, **keys)
    short = run()
    write_federation(**keys)
    longer, whole = run(), run(peer=start(out="elsewhere"))
    assert (longer.folder, longer.first.clock) == (short.folder, Clock(12))
    np.testing.assert_array_equal(stored_model(longer), stored_model(whole))
    assert longer.folder.rows() == whole.folder.rows()


@pytest.mark.parametrize(
    ("first", "edit"), [(stopped, {"seed": 1}), (stopped, {"model": "mlp"}), (run, {"l1": 0.1})]
)
def test_another_edit_starts_anew_loudly_and_going_back_revives_nothing(first, edit, caplog):
    write_federation()
    old = first()
    kept = files(old.folder.path)
    write_federation(**edit)
    new = first()
    assert re.search(f"ROUND 0.* change of {next(iter(edit))} .*init-model", caplog.text)

    write_federation()
    back = stopped(3)
    assert new.first.clock == back.first.clock == Clock()
    assert len({old.folder, new.folder, back.folder}) == 3
    assert run().first.clock == Clock(3)
    assert files(old.folder.path) == kept


def test_a_finished_run_stays_finished_though_a_new_sample_moves_its_rate():
    write_federation()
    finished = run()
    write_data(samples=61)
    write_federation(learning_rate=0.051)  # as `auto` does with a data set of one's own
    assert start().folder.path == finished.folder.path


def test_a_slip_that_is_undone_before_any_round_loses_nothing():
    write_federation()
    stopped()
    write_federation(seed=1)
    assert stopped(0).folder == stopped(0).folder
    write_federation()
    assert run().first.clock == Clock(13)


def test_runs_of_other_names_and_nodes_are_left_alone():
    write_federation(run="f-20240101")
    stopped()
    write_federation()
    stopped(peer=start("d"))
    assert run().first.clock == Clock()


@pytest.mark.parametrize(
    ("features", "rounds", "words"), [(5, 20, "has 15 parameters.* 18"), (4, 9, "at round 13")]
)
def test_what_cannot_go_on_is_an_error_that_changes_no_file(features, rounds, words):
    write_federation()
    stopped()
    kept = files()
    write_data(features=features)
    write_federation(rounds=rounds)
    with pytest.raises(ConfigError, match=words):
        run()
    assert files() == kept


@dataclass
class Summing(Algorithm):
    """Keeps a column for each neighbour, in an array that is square for four of them."""

    def start(self, w, turn):
        return {"w": w, "sums": np.full((4, turn.degree), -1.0), "other": np.zeros(4)}

    def step(self, state, inbox, turn):
        firsts = [float(layers[0][0]) for layers in inbox.neighbours]
        return {"sums": state["sums"] + firsts, "other": state["other"] + np.arange(4)}


WITH_ROWS = {"algorithm": f"{__name__}:Summing", "momentum": 0.0, "detect": "rank"}


@pytest.mark.parametrize("names_stored", [True, False])
def test_state_for_each_neighbour_follows_its_name(names_stored, monkeypatch):
    write_federation(**WITH_ROWS)
    with monkeypatch.context() as patch:
        if not names_stored:  # as an earlier release wrote it
            patch.setattr("bridge_flower.devices.local.recorder.neighbours_in", lambda *_: None)
        stopped_peer = stopped()
    write_federation("ezabc", **WITH_ROWS)
    before, after = state(stopped_peer.host), state(run().first)

    # The neighbours were a, b, d and e. They are e, z, a and b.
    assert len(set(before["detector.run"][:, 0])) > 2 < len(set(before["sums"][0]))
    np.testing.assert_equal(after["detector.run"][[0, 2, 3]], before["detector.run"][[3, 0, 1]])
    np.testing.assert_equal(after["sums"][:, [0, 2, 3]], before["sums"][:, [3, 0, 1]])
    assert (after["detector.run"][1].tolist(), after["sums"][0, 1]) == ([0, 0], -1)
    np.testing.assert_equal(after["other"], before["other"])


@pytest.mark.parametrize("prefix", ["", "robust-"])
def test_a_released_folder_goes_on_after_edits(prefix):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    [folder] = Path(out := f"{prefix}peers").absolute().glob("*-node-2")
    file, saved = Path(f"{prefix}federation.toml"), find_checkpoint(folder).snapshot
    for name in "45":
        file.write_text(f'{file.read_text()}{name} = "127.0.0.1:700{name}"\n')
        peer = stopped(saved.clock.round + 1, peer=start("2", file, "data/2.npz", out))
        assert (peer.folder.path, peer.first.clock) == (folder, saved.clock)
        np.testing.assert_array_equal(state(peer.first)["w"], state(saved)["w"])
        saved = peer.host.snapshot()


# While it runs


def test_a_new_graph_is_taken_up_between_exchanges():
    def replan(peer):
        graph = nx.empty_graph("abcdez")
        graph.add_edges_from(nx.complete_graph("abcez").edges)
        peer.before = state(peer.host)
        peer.recorder.replan(peer.host, peer.plan.with_members(Topology.of(graph)))
        peer.after = state(peer.host)

    write_federation(**WITH_ROWS)
    peer = stopped(9, {7: replan})
    np.testing.assert_equal(peer.after["sums"][:, :3], peer.before["sums"][:, [0, 1, 3]])
    assert peer.after["detector.run"][:, 1].tolist() == [7, 7, 7, 0]
    assert find_checkpoint(peer.folder.path).neighbours == list("abez")
    assert "z" in nx.read_graphml(peer.folder.path / "graph.graphml")

    write_federation("abcez", **WITH_ROWS)
    after = run()
    assert state(after.first)["detector.run"][:, 1].tolist() == [9, 9, 9, 2]
    assert {entry["node"] for entry in after.folder.summary()["suspects"]} == set("abez")


def test_a_clock_that_is_set_back_is_recorded_in_order():
    def go_back(peer):
        peer.host.clock = Clock(2)

    def look(peer):
        peer.saved = find_checkpoint(peer.folder.path).snapshot.clock.round

    write_federation()
    stopped(17)
    peer = run({17: go_back, 7: look})
    assert (rounds(peer), peer.saved) == (list(range(0, 21, 2)), 5)


@pytest.mark.parametrize("as_released", [False, True])
def test_a_finished_peer_starts_again_serves_its_model_and_changes_no_file(as_released):
    write_federation(rounds=18)
    first = run({17: lambda peer: shutil.copy(peer.folder.path / "checkpoint.safetensors", "old")})
    if as_released:
        shutil.copy("old", first.folder.path / "checkpoint.safetensors")
        summary = first.folder.summary()
        del summary["model_round"]
        first.folder.write_summary(summary)
    kept = files()
    write_federation("abcdez", rounds=18)
    again = run({"leave": KeyboardInterrupt()})
    assert (again.left.clock, files()) == (Clock(18), kept)
    np.testing.assert_array_equal(state(again.left)["w"], stored_model(first))
    assert again.recorder.result.summary == first.folder.summary()


# Ways out


@pytest.mark.parametrize("checkpoint_every", [5, 0])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ConnectionError, ZeroDivisionError])
def test_every_way_out_leaves_the_latest_model(error, checkpoint_every):
    write_federation(checkpoint_every=checkpoint_every)
    peer = stopped(error=error)
    module = load_model(peer.folder.path, torch.nn.Linear(4, 3))
    w = torch.nn.utils.parameters_to_vector(module.parameters()).detach().numpy()
    np.testing.assert_array_equal(w, state(peer.host)["w"])
    summary = peer.folder.summary()
    assert summary["status"] == ("interrupted" if error is KeyboardInterrupt else "failed")
    assert summary["model_round"] == 13


@pytest.mark.parametrize("is_noticed", [True, False])
def test_divergence_leaves_the_last_sound_model(is_noticed):
    def spoil(peer):
        peer.sound = state(peer.host)["w"]
        state(peer.host)["w"] = peer.sound * np.nan

    write_federation()
    peer = run({8: spoil}) if is_noticed else stopped(9, {8: spoil})
    np.testing.assert_array_equal(stored_model(peer), peer.sound)
    assert find_checkpoint(peer.folder.path).snapshot.clock == Clock(5)
    assert run().recorder.result.summary["status"] == ("diverged" if is_noticed else "completed")


# Damage


@pytest.mark.parametrize(
    ("pattern", "round"),
    [
        ("checkpoint.safetensors", 10),
        ("checkpoint*", 13),
        ("*.safetensors", 0),
        ("summary.json", 13),
        ("metrics.csv", 13),
        ("*", 0),
    ],
)
@pytest.mark.parametrize("tail", [b"", b"\0\xff\0\n"])
def test_damage_strands_no_device(pattern, round, tail, caplog):
    write_federation()
    before = stopped()
    for path in before.folder.path.glob(pattern):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2] + tail)
    peer = run()
    assert (peer.folder, peer.first.clock) == (before.folder, Clock(round))
    assert "damaged" in caplog.text or (pattern, tail) == ("metrics.csv", b"")
    assert peer.folder.summary()["status"] == "completed"
    assert rounds(peer) == sorted({0, *rounds(peer), 20})


@contextmanager
def disk():
    """Yield two events, which fill the disk and clear it: no file can then pass 100 bytes."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit(size):
        return lambda peer: resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))

    try:
        yield limit(100), limit(usual[0])
    finally:
        limit(usual[0])(None)


def test_a_full_disk_is_one_warning_and_the_writing_catches_up(monkeypatch, caplog):
    def look(peer):
        peer.storage = peer.recorder.progress["storage"]
        peer.names = {path.name for path in peer.folder.path.iterdir()}

    def look_again(peer):
        peer.saved = find_checkpoint(peer.folder.path).snapshot.clock

    monkeypatch.setattr(device_folder, "RETRY_SECONDS", 0)
    write_federation()
    with disk() as (fill, clear):
        peer = run({6: fill, 16: look, 17: clear, 18: look_again})
    assert peer.storage == "cannot write checkpoint.safetensors, metrics.csv (File too large)"
    assert not [name for name in peer.names if "part" in name or "tmp" in name]
    assert (peer.saved, caplog.text.count("Cannot write")) == (Clock(15), 1)
    assert "storage" not in peer.recorder.progress
    assert peer.folder.rows() == run(peer=start(out="elsewhere")).folder.rows()


def test_a_disk_that_stays_full_is_named_at_the_end_and_the_run_can_be_finished():
    write_federation()
    with disk() as (fill, _), pytest.raises(StorageError, match=r"not write .*models\.safetensors"):
        run({6: fill}, peer := start())
    assert peer.left.clock == Clock(20)
    assert peer.folder.summary()["identity"]
    again = run()
    assert again.first.clock == Clock(5)
    np.testing.assert_array_equal(stored_model(again), state(peer.host)["w"])


# Without an end


def test_an_unlimited_run_evaluates_by_doubling_and_by_the_clock(monkeypatch):
    def a_minute_passes(peer):
        peer.recorder._evaluated_at -= recorder_module.UNLIMITED_EVALUATION_SECONDS

    write_federation(rounds="unlimited", eval_every=0)
    peer = stopped(100, {40: a_minute_passes})
    assert (rounds(peer), len(peer.recorder.rows)) == ([0, 1, 2, 4, 8, 16, 32, 41, 82], 2)
    assert 'rounds = "unlimited"' in (peer.folder.path / "config.toml").read_text()
    write_federation(rounds=102)
    assert run().first.clock == Clock(100)


@pytest.mark.parametrize("keys", [{"consensus_steps": 2}, {"algorithm": "balance"}])
def test_unlimited_is_refused_where_the_end_matters(keys):
    write_federation(rounds="unlimited", **keys)
    with pytest.raises(ConfigError, match=r"no last round|number of rounds"):
        start()


def test_init_model_is_beside_the_federation_file_and_only_starts_a_run():
    write_federation()
    trained = stopped()
    write_federation(seed=1)
    run_name = read_federation(Path("f.toml")).run
    write_federation(seed=1, init_model="start.safetensors")
    Path("site").mkdir()
    shutil.move("f.toml", "site")
    shutil.copy(trained.folder.path / "models.safetensors", "site/start.safetensors")

    assert read_federation(Path("site/f.toml")).run == run_name
    peer = stopped(4, peer=start(file="site/f.toml"))
    np.testing.assert_array_equal(state(peer.first)["w"], stored_model(trained))
    write_federation(seed=1)
    assert run().first.clock == Clock(4)
