"""Under `epsilon`, nothing but its steps reads a device's samples."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from own_tasks import points
from planned_tasks import named_fixture  # noqa: F401
from short_runs import real_grid, under_flower
from torch import nn
from torch.utils.data import StackDataset
from wards import schema, write_ward

from bridge_flower import ConfigError
from bridge_flower.cli import display
from bridge_flower.data.fresh.holdout import Holdout
from bridge_flower.defences.detector import opinions
from bridge_flower.devices.fleet.federation_file import read_federation
from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local.budget import ledger_files
from bridge_flower.devices.local.recorder import DeviceRecorder
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.devices.monitoring.observer import Observer
from bridge_flower.flower.app import client_app
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.loop import Overlay, run_rounds
from bridge_flower.runtime.planning.make import make_plan

KEYS = {"algorithm": "local", "b": 0, "topology": "complete", "epsilon": 3, "rounds": 3}
BY_SCHEMA = {"data-schema": "schema.json"}


def opened(keys, data="", window=0):
    Path("f.toml").write_text(tomli_w.dumps(KEYS | keys | {"addresses": {"a": "127.0.0.1:7001"}}))
    return Peer.open(Path("f.toml"), DeviceSettings(insecure=True, data=data), "a", window=window)


def summary_of(peer):
    recorder = DeviceRecorder(peer.plan, peer.folder, bool)
    run_rounds(peer.plan.host([0]), Overlay(), recorder)
    return recorder.result.summary


@pytest.fixture
def ward():
    write_ward("own.csv", ["low", "mid"], ["east"])
    Path("made-up.csv").write_text("ward,level,shift,y\neast,-5,day,low\nwest,5,late,mid\n")
    assert "Made" in schema("made-up.csv")


@pytest.mark.usefixtures("ward")
def test_a_lone_file_is_all_trained_on_and_gives_no_score(capsys):
    peer = opened(BY_SCHEMA | {"rounds": 20, "attack": "backdoor", "byzantine": 0}, "own.csv")
    assert len(peer.plan.task.shards[0]) == 120
    summary = summary_of(peer)
    assert (summary["status"], summary["warnings"], summary["loss"]) == ("completed", [], None)
    assert summary["accuracy"] == {"mean": None, "min": None}
    assert (summary.get("scores"), summary["backdoor_success"]) == (None, None)
    assert all(math.isnan(row.accuracy) and not row.loss for row in peer.folder.rows())
    display.summarise(peer.plan, summary, peer.folder.path)
    assert "no score" in capsys.readouterr().out


@pytest.mark.usefixtures("ward")
def test_only_the_test_file_is_scored_even_if_private_rows_are_like_its_own():
    Path("own").mkdir()
    shutil.copy("own.csv", "own/train.csv")
    Path("own/test.csv").write_text("".join(Path("own.csv").read_text().splitlines(True)[:31]))
    peer = opened(BY_SCHEMA | {"rounds": 20}, "own")
    assert (len(peer.plan.task.data.train), len(peer.plan.task.data.test)) == (120, 30)
    assert summary_of(peer)["accuracy"]["mean"] > 0.9


@pytest.mark.usefixtures("ward", "server")
def test_supernodes_report_no_score():
    grid = real_grid(client_app.app, 2)
    for node, context in grid.contexts.items():
        context.node_config["data"] = shutil.copy("own.csv", f"{node}.csv")
    keys = KEYS | BY_SCHEMA | {"nodes": 2, "algorithm": "dgd"}
    under_flower(grid, "run", **keys)
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["status"], summary["warnings"], summary["loss"]) == ("completed", [], None)
    assert [claim["accuracy"] for claim in summary["reported"].values()] == [None, None]


def test_public_samples_have_no_budget_beyond_out(named):
    plan = opened(named(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10)))).plan
    assert [file.parent.name for file in ledger_files(plan, Path("runs"), "a")] == ["runs"]


@pytest.mark.usefixtures("ward")
def test_a_trial_on_public_samples_spends_nothing_of_a_nodes_own():
    assert summary_of(opened({}))["privacy"]["stopped"] == "its budget is spent"
    assert summary_of(opened(BY_SCHEMA | {"rounds": 20}, "own.csv"))["privacy"]["steps"] == 20


@pytest.mark.usefixtures("ward")
def test_a_newcomer_may_not_spend_a_founders_samples_again():
    opened(BY_SCHEMA | {"dataset": "own.csv"})
    plan = read_federation(Path("f.toml")).plan
    with pytest.raises(ConfigError, match="would spend their budget again"):
        DeviceSettings().own_plan(plan, 1)


@pytest.mark.usefixtures("ward")
@pytest.mark.parametrize("with_test", [False, True])
def test_the_stored_split_does_not_tell_which_rows_a_node_holds(with_test):
    def stored(rows):
        write_ward("own/train.csv", ["low", "mid"], ["east"], rows=rows)
        opened(BY_SCHEMA, "own").samples._wanted()[1].write(Path())
        return Holdout.read(Path()).digest()

    Path("own").mkdir()
    if with_test:
        shutil.copy("own.csv", "own/test.csv")
    assert stored(120) == stored(119)


def lone():
    return torch.rand(60, 4), torch.arange(60) % 3


@pytest.mark.parametrize("data", [lone, lambda: StackDataset(*lone()), points])
def test_a_tasks_own_data_is_scored_only_on_a_part_that_it_sets_apart(named, data):
    peer = opened(named(lambda: nn.Linear(4, 3), data=data))
    assert (summary_of(peer)["accuracy"]["mean"] is None) == (data is not points)


@pytest.mark.parametrize(
    ("model", "labels"),
    [(lambda _, classes: nn.Linear(4, classes), [0, 1, 2]), (lambda: nn.Linear(4, 3), [1, 5, 9])],
)
def test_a_tasks_own_labels_may_not_decide_the_classes(named, model, labels):
    with pytest.raises(ConfigError, match="would decide the classes"):
        opened(named(model, data=lambda: (torch.rand(60, 4), torch.tensor(labels * 20))))


@pytest.mark.usefixtures("ward")
@pytest.mark.parametrize(
    ("keys", "data", "reason"),
    [
        ({"dataset": "own.csv"}, "", "would decide its own classes"),
        ({"dataset": "own.npz"}, "", "would decide its own classes"),
        ({}, "own.csv", "from public or made-up samples"),
        (BY_SCHEMA | {"dataset": "own.csv", "partition": "dirichlet"}, "", "by their labels"),
        (BY_SCHEMA | {"test-share": 0.5}, "own.csv", "holds none of its samples out"),
    ],
)
def test_what_would_read_the_samples_without_noise_is_refused(keys, data, reason):
    np.savez("own.npz", x=np.random.default_rng(0).random((80, 3)), y=np.arange(80) % 2)
    with pytest.raises(ConfigError, match=reason):
        opened(keys, data).plan.initial()


def test_the_default_delta_covers_the_default_window_and_a_wider_one_is_refused_at_the_start():
    np.savez("own.npz", x=np.zeros((100_000, 1)), y=np.arange(100_000) % 2)
    assert len(opened({}, "own.npz").plan.task.shards[0]) == 100_000
    with pytest.raises(ConfigError, match="may hold 1,000,000 samples"):
        opened({}, "own.npz", window=10**6)


@pytest.mark.usefixtures("ward")
def test_under_a_higher_delta_the_default_window_ends_where_that_does():
    peer = opened(BY_SCHEMA | {"delta": 0.005}, "own.csv")
    write_ward("own.csv", ["low", "mid"], ["east"], rows=300)
    source, holdout = peer.samples._wanted()
    assert len(peer.plan.with_samples(source.read(holdout).data).task.shards[0]) == 199


@pytest.mark.usefixtures("ward")
def test_a_simulation_needs_no_schema_and_says_that_it_protects_nobody(cli):
    keys = "dataset=own.csv", "epsilon=3", "rounds=1", "nodes=2", "algorithm=local"
    assert "protects nobody" in cli("run", *keys, "topology=complete")


@pytest.mark.parametrize("attack", ["none", "gaussian", "sign-flip"])
def test_a_neighbour_that_only_needs_more_noise_is_no_suspect(attack, monkeypatch):
    monkeypatch.setattr("bridge_flower.devices.monitoring.observer._ALLOWANCE", 1e6)
    Path("sites").mkdir()
    for site, count in enumerate([80, 4000, 4000, 4000]):
        x = np.random.default_rng(site).normal(size=(count, 8))
        np.savez(f"sites/{site}.npz", x=x, y=x[:, :3].argmax(axis=1))
    keys = {"dataset": "sites", "epsilon": 1, "b": 1, "attack": attack, "byzantine": "[0]"}
    plan = make_plan(make_config(keys, {"byzantine": 0} if attack == "none" else {}))
    host, own = plan.host(plan.nodes), opened({"classes": 3}, "sites/1.npz").plan
    observer = Observer(own, plan.host([1]))
    for _ in range(40):
        _, inbox, turn = next(s for s in host.channel.deliver(host, {}) if s[2].node == 1)
        observer.combine({}, inbox, turn.setting)
        flags = opinions(observer.memory())[:, 1]
        host.step({})
    assert (flags[0], observer.mild()[0]) == (True, attack == "none")
