"""Peers whose files change while they train."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from arriving import append, lines, sides, source, write
from peers import cli, federation_fixture, fleet  # noqa: F401
from processes import wait_for
from safetensors.numpy import load_file

from bridge_flower import ConfigError
from bridge_flower.data.fresh.spare import Spare
from bridge_flower.devices.direct.overlay import RemovedError
from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local import watching
from bridge_flower.devices.local.own_samples import OwnSamples
from bridge_flower.devices.local.recorder import DeviceRecorder
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.runtime.config.keys import make_config

PAIR = {"algorithm": "dgd", "b": 0, "detect": None}


@pytest.fixture(name="taken")
def taken_fixture(monkeypatch):
    """Each data set that a peer has gone on with."""
    taken, retrain_on = [], DeviceRecorder.retrain_on

    def noting(recorder, host, plan):
        retrain_on(recorder, host, plan)
        taken.append(plan.task.data)

    monkeypatch.setattr(watching, "LOOK_SECONDS", 0.05)
    monkeypatch.setattr(DeviceRecorder, "retrain_on", noting)
    return taken


def test_a_peer_follows_its_file_and_keeps_its_last_good_data(federation, taken):
    def await_data(condition):
        wait_for(lambda: condition(peers.status()["a"].data), 60)
        return peers.status()["a"].data

    for name in "ab":
        write(f"{name}.csv", range(100))
    source("a.csv")
    peers = federation("ab", **PAIR, data_schema="schema.json", learning_rate=1e-5)
    peers.start("ab", data="{}.csv")
    peers.await_round(2)
    first = peers.status()["a"].data

    append("a.csv", lines(range(100, 300)) + "300.5,east,st")
    grown = await_data(lambda data: data.samples > first.samples)
    assert set.union(*sides(taken[0])) == set(range(300))
    assert (grown.newest > first.newest, grown.drift) == (True, "in feature 'size'")

    append("a.csv", "ay,1\n")
    assert await_data(lambda data: "line 302: 4 cells" in data.problem).samples == grown.samples
    write("a.csv", range(3))
    await_data(lambda data: "has only" in data.problem)
    peers.await_round(peers.rows["a"][-1].round + 2)
    assert len(taken) == 1

    spare = Path("runs/node-a.samples")
    wait_for(lambda: len(np.load(spare)["x"]) == grown.samples, 60)
    peers.stop()
    cli("peer", "f.toml", "--certs", "a", "--data", "gone.csv", code=1)
    append("a.csv", "1,east,stay,1\n")
    round = peers.rows["a"][-1].round
    peers.start("ab", data="{}.csv")
    peers.await_round(round + 2)
    assert peers.rows["a"][0].round >= round
    assert await_data(lambda data: "line 5: 4 cells" in data.problem).samples == grown.samples
    assert peers.status()["a"].data.drifted_at == grown.drifted_at
    write("a.csv", reversed(range(400)))
    await_data(lambda data: data.samples > grown.samples and not data.problem)
    assert sides(taken[0])[1] == sides(taken[1])[1] & set(range(300))


@pytest.mark.parametrize(("later", "drift"), [(0, ""), (200, "in feature 'size'")])
def test_a_drift_while_a_peer_was_off_is_noticed(later, drift):
    def started(learnt_in):
        samples = OwnSamples(0, learnt_in, Spare(Path("spare"), "run"))
        samples.load(make_config({"data-schema": "schema.json"}), "d.csv")
        return samples

    write("d.csv", range(300))
    source("d.csv")
    first = started(None)
    first._write_spare()
    first._holdout.write(Path())
    Path("drift.json").write_text('{"format": 1, "drift": "damaged", "drifted_at": NaN}')
    append("d.csv", lines(range(300, 300 + later)))
    status = started(Path()).status
    assert (status.drift, status.newest) == (drift, Path("d.csv").stat().st_mtime)


@pytest.fixture(name="read_in_place")
def read_in_place_fixture(monkeypatch):
    """It saves starting a process, and the first test has the real reader."""

    def read(_, source, holdout):
        try:
            return source.read(holdout)
        except ConfigError as error:
            return str(error)

    monkeypatch.setattr(watching.Watcher, "_read", read)


@pytest.mark.usefixtures("read_in_place")
def test_a_last_line_counts_once_its_writer_has_closed_the_file(monkeypatch):
    monkeypatch.setattr(watching, "LOOK_SECONDS", 0.05)
    monkeypatch.setattr(watching, "RETRY_SECONDS", 0)
    counts, samples = [], OwnSamples(0, None, Spare(Path("spare"), "run"))
    monkeypatch.setattr(samples, "_found", lambda _, found: counts.append(len(found.marks)))
    write("d.csv", range(30))
    source("d.csv")
    append("d.csv", "30.5,east,home")
    os.utime("d.csv", (1e9, 1e9))
    with Path("d.csv").open("a") as file:
        samples.load(make_config({"data-schema": "schema.json"}), "d.csv")
        with samples.watching():
            wait_for(lambda: counts == [30] * len(counts) and counts, 60)
            file.close()
            wait_for(lambda: counts[-1] == 31, 60)


@pytest.mark.parametrize("task", [None, "t.py:task"])
@pytest.mark.usefixtures("read_in_place")
def test_the_model_learns_from_the_new_samples(federation, taken, task):
    def save(name, count, shift):
        y = np.arange(count) % 2
        x = np.random.default_rng(count).normal(size=(count, 2)) + 6 * np.eye(2)[y]
        np.savez(f"{name}.npz", x=x, y=(y + shift) % 2)

    Path("t.py").write_text(
        "import torch, bridge_flower\n"
        "task = bridge_flower.TorchTask(lambda shape, classes: torch.nn.Linear(2, classes))"
    )
    for name in "ab":
        save(name, 200, 0)
    peers = federation("ab", **PAIR, classes=2, learning_rate=0.05, task=task)
    peers.start("ab", data="{}.npz")
    wait_for(lambda: peers.rows["a"] and peers.rows["a"][-1].accuracy > 0.95, 60)
    for name in "ab":
        save(name, 50, 1)
    wait_for(lambda: len(taken) == 2, 60)
    peers.await_round(peers.rows["a"][-1].round + 2)
    wait_for(lambda: peers.rows["a"][-1].accuracy > 0.95, 60)
    peers.stop()
    [w] = load_file(next(Path("runs").glob("*-node-a/models.safetensors"))).values()
    assert w[1] + w[2] > w[0] + w[3]  # each feature now speaks for the other class


def test_a_restart_is_refused_if_a_shared_table_now_has_another_form(federation):
    write("d.csv", range(100))
    peers = federation("ab", **PAIR, dataset="d.csv")
    peers.start("ab")
    peers.await_round(2)
    peers.stop()
    table, round = Path("d.csv").read_text(), peers.rows["a"][-1].round
    for what, changed in [
        ("scaling", table + lines(range(100, 150))),
        ("classes", table.replace("stay", "away")),
        ("features", table.replace("size", "age")),
    ]:
        Path("d.csv").write_text(changed)
        with pytest.raises(ConfigError, match=f"and with it the {what}"):
            Peer.open(Path("f.toml"), DeviceSettings(certs="a")).run()
    Path("d.csv").write_text(table)
    peers.start("ab")
    peers.await_round(round + 2)
    assert peers.rows["a"][0].round >= round


def test_an_abandoned_run_leaves_no_copy_beside_that_of_the_next(federation, taken):
    def copies():
        return [len(np.load(path)["marks"]) for path in Path("runs").glob("*node-a.samples")]

    peers = federation("abc", **PAIR)
    for run, count in ("first", 8), ("second", 6):
        np.savez("d.npz", x=np.eye(count, 2), y=np.arange(count) % 2)
        peers.write("abc", **PAIR, run=run, classes=2, learning_rate=0.1)
        peers.start("a", data="d.npz")
        wait_for(lambda count=count: count in copies(), 60)
        peers.stop()
        assert copies() == [count]
    fleet("remove", "a", "--offline")
    shutil.copy("certs/watcher/roster.json", "a")
    with pytest.raises(RemovedError):
        peers.start("a", data="d.npz")
    assert not copies()
