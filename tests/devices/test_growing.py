"""`bridge-flower fleet grow`, with real peers on threads, over mutual TLS."""

import json
import shutil
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
from peers import Federation, cli, federation_fixture, fleet  # noqa: F401
from processes import wait_for
from safetensors.numpy import load_file
from wards import schema, write_ward

from bridge_flower import ConfigError, load_model
from bridge_flower.data.growth import grown
from bridge_flower.data.schema import load_schema
from bridge_flower.devices.direct.fetching.greeter import offer
from bridge_flower.devices.direct.protocol.transport import Route
from bridge_flower.devices.fleet.growing import grown_plan, schema_in_force
from bridge_flower.devices.fleet.operator import Fleet
from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local import watching
from bridge_flower.devices.local.carry_over import resized
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.devices.trust.authority import load_authority
from bridge_flower.devices.trust.identity import Credentials, tls_name
from bridge_flower.devices.trust.roster import Roster
from bridge_flower.runtime.results.checkpoint import find_checkpoint

KEYS = {"data_schema": "schema.json", "model": "softmax", "algorithm": "robust"}
ALONE = KEYS | {"algorithm": "local", "b": 0, "round_interval": None, "detect": None}
GAINS = ["--class", "high", "--value", "ward=north", "--value", "shift=night"]


@pytest.fixture(autouse=True)
def wards():
    for seed, name in enumerate("abcde"):
        write_ward(f"{name}.csv", ["low", "mid"], ["east", "west"], seed)
    schema("a.csv")


def folder_of(name):
    [folder] = Path("runs").glob(f"*-node-{name}")  # and no run has started again in another
    return folder


def opened(name="a"):
    settings = DeviceSettings(certs=f"certs/node-{name}", data=f"{name}.csv")
    return Peer.open(Path("f.toml"), settings)


def in_force():
    known = Fleet.open(Path("f.toml"), "certs")
    return schema_in_force(known.federation, known.roster)


def test_a_fleet_grows_as_it_trains_and_a_peer_that_was_off_rejoins(
    federation, caplog, monkeypatch
):
    monkeypatch.setattr(watching, "LOOK_SECONDS", 1000)  # so they keep the samples that they hold
    keys = {"round_grace": 0.1, "round_timeout": 30, "momentum": 0.5, "round_interval": 0.01}
    peers = federation("abcde", **KEYS, **keys, compression="sparse", detect=None)
    peers.start("abcde", data="{}.csv")
    peers.await_round(20)
    with Fleet.open(Path("f.toml"), "certs").watcher(["e"]) as watcher:
        watcher.stop()
    peers.runs["e"].exception(60)
    assert "gains the class 'high'" in fleet("grow", *GAINS[:2], "--offline")
    older = Path("certs/roster.json").read_bytes()
    fleet("push", "--to", "a")
    wait_for(lambda: caplog.text.count("the schema gains the class 'high'") == 4)
    assert "4 of 5 peers" in fleet("grow", *GAINS)
    wait_for(lambda: caplog.text.count("the schema gains 'north' in 'ward', 'night'") == 4)
    peers.await_round(peers.rows["a"][-1].round + 15)
    peers.start("e", data="{}.csv")
    peers.await_hearing({"a": "bcde", "e": "abcd"})
    peers.await_round(peers.rows["a"][-1].round + 10)

    for name, said in peers.status().items():
        assert not any(link.suspect for link in said.neighbours.values())
        rows = [row for row in peers.rows[name] if row.round >= 20]
        assert {(row.accuracy, row.dropped) for row in rows} == {(1, 0)}
        assert rows[-1].unscreened == rows[0].unscreened
        # The saved model follows at once, and the summary says what it takes and gives.
        summary = json.loads((folder_of(name) / "summary.json").read_text())
        assert summary["classes"] == ["low", "mid", "high"]
        x = torch.tensor([[1, 0, -4, 1, 0, 0, 0], [0, 0, 4, 0, 1, 1, 0.0]])
        assert load_model(folder_of(name), torch.nn.Linear(7, 3))(x).argmax(1).tolist() == [0, 1]
    assert "Refused" not in caplog.text

    # No peer can take the schema back, or grow it.
    cli("certs", "other", "d")
    newest = Fleet.open(Path("f.toml"), "certs").roster
    enormous = {key: [("", str(n)) for n in range(9000)] for key in newest.grown}
    forged = newest.model_copy(update={"version": 9, "grown": enormous})
    forged = forged.signed(load_authority(Path("other/authority")).key)

    def offered(name, data):
        route = Route(peers.addresses[name], tls_name(name), Credentials.load(Path("certs/node-d")))
        with route.channel() as channel:
            return offer(channel, "", data, 30)

    assert offered("a", older) == 2
    for name, data in (("b", forged), ("c", older.replace(b"high", b"evil"))):
        with pytest.raises(grpc.RpcError, match="not signed by this federation's authority"):
            offered(name, data)
    peers.await_round(peers.rows["a"][-1].round + 2)
    peers.stop()
    for name in "abc":
        assert load_file(folder_of(name) / "models.safetensors")[name].size == 3 * (7 + 1)


def test_rows_that_the_schema_lacked_are_learnt_once_it_has_grown(federation, monkeypatch):
    monkeypatch.setattr(watching, "LOOK_SECONDS", 0.05)
    write_ward("a.csv", ["low", "mid", "high"], ["east", "west", "north"], rows=300)
    peers = federation("a", **ALONE | {"round_interval": 0.002, "eval_every": 10}, decay_rounds=0)
    peers.start("a", data="{}.csv")
    peers.await_round(50)
    assert "'high'" in peers.status()["a"].data.lacking
    fleet("grow", "--class", "high")
    wait_for(lambda: "'north'" in peers.status()["a"].data.lacking)
    schema("a.csv", out="a.json")
    assert "gains 'night' in 'shift'" in fleet("grow", "a.json")
    wait_for(lambda: not peers.status()["a"].data.lacking)
    peers.await_round(peers.rows["a"][-1].round + 400)
    peers.stop()
    x = torch.tensor([[1, 0, 0, 0, 0, 0, 1], [0, 0, 4, 1, 0, 1, 0], [0, 1, 4, 1, 0, 0, 0.0]])
    assert load_model(folder_of("a"), torch.nn.Linear(7, 3))(x).argmax(1).tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    "keys",
    [
        {"algorithm": "robust", "optimizer": "adam"},
        {"algorithm": "gt-sarah", "b": 0},
        {"algorithm": "bridge-t", "momentum": 0.9, "byzantine": "d", "attack": "sign-flip"},
    ],
)
def test_all_that_a_node_remembers_is_carried_over(keys):
    """With 7 features and 2 classes, the model is as long as `robust.medians`."""
    Federation("abcd", **KEYS | keys)
    schema("--grow", "schema.json", "--value=ward=x", "--value=ward=y", out="seven.json")
    plan, _ = grown_plan(opened().plan, seven := load_schema("seven.json"))
    host, rng = plan.host(plan.nodes), np.random.default_rng(0)
    for _ in range(3):
        like = host.like()
        host.step({n: like + rng.normal(0, 0.01, like.shape).astype("f") for n in (1, 2, 3)})
    larger, resizing = grown_plan(plan, grown(seven, [("", "high"), ("shift", "night")]))
    [before] = host.snapshot().states.values()
    after = resized(before, resizing, larger.host(plan.nodes), 3)
    assert after.keys() == before.keys()
    for name, entry in before.items():
        kept = after[name]
        if entry.shape == (16,) and name != "robust.medians":
            assert entry.any()
            kept = np.append(kept[:24].reshape(3, 8)[:2, :7], kept[24:26])
        np.testing.assert_array_equal(kept, entry, name)


@pytest.mark.parametrize("lost", ["nothing", "checkpoints", "summary's growth"])
def test_a_peer_goes_on_from_either_side_of_a_growth(lost):
    """As after a crash between any two of the files that a growth writes."""
    peers = Federation("a", **ALONE, rounds=30)
    opened().run()
    shutil.copytree(folder_of("a"), "first")
    peers.write("a", **ALONE, rounds=31)
    fleet("grow", *GAINS, "--offline")
    shutil.copy("certs/roster.json", "certs/node-a")
    if lost == "summary's growth":
        opened().run()
        shutil.copy("first/summary.json", folder_of("a"))
    for file in folder_of("a").glob("checkpoint*") if lost != "nothing" else ():
        file.write_bytes(b"")
    rows = []
    after = opened().run(rows.append).models["a"]
    assert [row.round for row in rows][-1:] == [31]
    assert len(rows) <= 2
    before = load_file("first/models.safetensors")["a"][:10].reshape(2, 5)
    np.testing.assert_allclose(after[:21].reshape(3, 7)[:2, :5], before, atol=0.1 * before.max())


def test_an_edited_file_grows_a_run_that_began_from_a_model_and_nothing_shrinks_it():
    peers = Federation("a", **ALONE, rounds=5, run="first")
    shutil.move(opened().run().out, "first")
    peers.write("a", **ALONE, rounds=5, init_model="first")
    opened().run()
    schema("--grow", "schema.json", *GAINS, out="grown.json")
    peers.write("a", **ALONE | {"data_schema": "grown.json"}, rounds=6, init_model="first")
    assert opened().run().models["a"].size == 24
    peers.write("a", **ALONE, rounds=7, init_model="first")
    with pytest.raises(ConfigError, match=r"has gained the class 'high'.* cannot shrink"):
        opened().run()
    assert find_checkpoint(folder_of("a")).snapshot.clock.round == 6


def test_a_privacy_budget_is_spent_through_a_growth_as_without_one():
    Federation("a", **ALONE, rounds=10, epsilon=3)
    settings = DeviceSettings(certs="certs/node-a", data="a.csv", out="control")
    control = Peer.open(Path("f.toml"), settings).run().summary["privacy"]
    fleet("grow", *GAINS, "--offline")
    peer, roster = opened(), Path("certs/roster.json").read_bytes()
    result = peer.run(lambda row: row.round == 5 and peer.endpoint.certs.accept(roster))
    assert (peer.plan.initial().size, result.models["a"].size) == (12, 24)
    assert result.summary["privacy"] == control
    assert control["steps"] == 10


def test_a_task_is_refused_and_loses_nothing():
    Path("mine.py").write_text(
        "import torch, bridge_flower\ntask = bridge_flower.TorchTask(lambda: torch.nn.Linear(5, 2))"
    )
    keys = ALONE | {"model": None, "task": "mine.py:task", "learning_rate": 0.1}
    peers = Federation("a", **keys, rounds=3)
    opened().run()
    files = {path: path.read_bytes() for path in folder_of("a").iterdir()}
    assert "Only a built-in model can grow" in fleet("grow", *GAINS, code=2)
    assert not Path("certs/roster.json").exists()
    schema("--grow", "schema.json", *GAINS[:2], out="grown.json")
    peers.write("a", **keys | {"data_schema": "grown.json"}, rounds=4)
    with pytest.raises(ConfigError, match="has 2 outputs for a sample, but the data has 3"):
        opened().run()
    Path("mine.py").write_text(Path("mine.py").read_text().replace("5, 2", "5, 1 + 2"))
    sys.modules.pop("mine", None)
    with pytest.raises(ConfigError, match="Only a built-in model can grow"):
        opened().run()
    assert files == {path: path.read_bytes() for path in folder_of("a").iterdir()}


def test_growths_that_were_signed_apart_both_hold_and_a_model_follows_the_names():
    Federation("abcd", **KEYS)
    shutil.copytree("certs", "backup")
    fleet("grow", "--class", "x", "--value", "ward=x", "--offline", "--certs", "backup")
    fleet("grow", "--class", "y", "--value", "shift=y", "--offline")
    plan, _ = grown_plan(opened().plan, in_force())
    fleet("grow", "--class", "z", "--offline", "--certs", "backup")
    known = Fleet.open(Path("f.toml"), "certs")
    known.certs.accept(Path("backup/roster.json").read_bytes())
    both = schema_in_force(known.federation, known.roster)
    assert both.classes == ["low", "mid", "x", "z", "y"]
    w = np.arange(21, dtype=np.float32)
    weights = grown_plan(plan, both)[1](w)[:35].reshape(5, 7)
    np.testing.assert_array_equal(weights[[0, 1, 4]][:, [0, 1, 2, 3, 4, 6]].ravel(), w[:18])


def test_only_a_roster_that_grows_a_schema_has_the_new_format():
    Federation("abcde", **KEYS)
    fleet("unlink", "a", "b", "--offline")
    file = json.loads(Path("certs/roster.json").read_text())
    assert (file["format"], "grown" in file["roster"]) == (1, False)
    fleet("grow", *GAINS, "--offline")
    fleet("link", "a", "b", "--offline")
    assert json.loads(Path("certs/roster.json").read_text())["format"] == 2
    Path("shown.json").write_text(fleet("show", "--schema"))
    assert load_schema("shown.json").classes == ["low", "mid", "high"]
    assert Roster().digest == "4087432b636b7ac192c5cd7b0b52feb7"  # as released peers compute it
