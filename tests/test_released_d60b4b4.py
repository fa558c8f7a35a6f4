"""What release d60b4b4 stored opens, though in another folder than it was written in."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from repository import TESTS
from safetensors.numpy import load_file
from stored_files import (
    assert_holds,
    assert_reaches,
    assert_went_on,
    figures,
    mark,
    read_json,
)

from bridge_flower import ConfigError, load_model, simulate
from bridge_flower.common import Clock, load_users
from bridge_flower.devices.fleet.federation_file import read_federation
from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local.recorder import DeviceRecorder
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.runtime.config.reading import config_of
from bridge_flower.runtime.loop import Overlay, run_rounds
from bridge_flower.runtime.planning.make import make_plan

STORED = TESTS / "released" / "d60b4b4"
EXPECTED = STORED / "expected"
TABLE = {"dataset": "data/parts.csv"}


@pytest.fixture(autouse=True)
def _stored(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


@pytest.mark.filterwarnings("ignore:A graph has no server")
@pytest.mark.parametrize(
    ("name", "moved"),
    [
        ("defaults", TABLE),
        ("module", TABLE | {"task": "task.py:task"}),
        ("app-graph", {"app": "app"}),
    ],
)
def test_an_interrupted_run_goes_on_from_its_checkpoint(name, moved):
    mark(name)
    simulate(resume=name, **moved)
    assert_reaches(name, EXPECTED / name, marked=True)


@pytest.mark.parametrize(
    ("name", "moved", "removed", "round"),
    [
        ("robust-v1", {}, "robust-v1 and exclude-v1", 10),
        ("robust-v1-star", {}, "robust-v1 and exclude-v1", 10),
        ("robust", TABLE, "robust-v2", 10),
        ("app-star", {"app": "app"}, "robust-v2", 3),
    ],
)
def test_a_run_of_removed_methods_is_reported_and_goes_on_under_their_successors(
    cli, caplog, name, moved, removed, round
):
    algorithm, report = removed.split()[0], Path(name, "report/results.md")
    cli("report", name, "--no-baselines")
    assert f"| algorithm | {algorithm} |" in report.read_text()
    with pytest.raises(ConfigError, match="Write algorithm=robust\\."):
        simulate(resume=name, algorithm=algorithm)

    for more in ({}, {"rounds": 22}):
        simulate(resume=name, **moved, **more)
        assert_went_on(name, STORED / name, removed, round)
    assert caplog.text.count(removed) == 1
    cli("report", name, "--no-baselines")
    assert f"first rounds were under {algorithm}" in report.read_text()
    assert "| algorithm | robust |" in report.read_text()


@pytest.mark.parametrize(
    ("name", "moved", "gone"), [("robust-v1", {}, "trail"), ("robust", TABLE, "axes")]
)
def test_a_run_of_a_removed_method_goes_on_from_its_very_models(name, moved, gone):
    plan = make_plan(config_of({"resume": name} | moved))
    host, stored = plan.host(plan.nodes), load_file(f"{name}/checkpoint.safetensors")
    assert f"state.{gone}" in stored
    for node, state in host.states.items():
        state |= {key: stored[f"state.{key}"][node] for key in state if "robust." not in key}
    host.clock = Clock(10)
    for _ in range(10):
        host.step({})

    for node, w in simulate(resume=name, **moved).models.items():
        np.testing.assert_array_equal(w, host.states[node]["w"])
    assert f"state.{gone}" not in load_file(f"{name}/checkpoint.safetensors")


def test_a_stored_config_of_robust_runs_todays(cli):
    cli("run", "robust/config.toml", "dataset=data/parts.csv", "rounds=1", "out=again")
    cli("report", "again", "--no-baselines")
    assert "| algorithm | robust |" in Path("again/report/results.md").read_text()


def test_a_peer_of_robust_is_in_another_run_than_the_releases_but_goes_on_in_its_folder():
    file, [folder] = Path("robust-federation.toml"), Path("robust-peers").iterdir()
    assert read_federation(file).run not in folder.name
    file.write_text(file.read_text().replace("rounds = 4", "rounds = 6"))
    peer = Peer.open(file, DeviceSettings(insecure=True, out="robust-peers"), "0")
    host, stored = peer.plan.host([0]), load_file(folder / "checkpoint.safetensors")

    class Echo(Overlay):
        def exchange(self, host):
            if host.clock.round == 4:
                np.testing.assert_array_equal(host.states[0]["w"], stored["state.w"][0])
            return {node: host.like() + node / 1000 for node in (1, 2, 3)}

    run_rounds(host, Echo(), DeviceRecorder(peer.plan, peer.folder, lambda row: None))
    assert_went_on(folder, STORED / folder, "robust-v2", 4)
    assert stored.keys() - load_file(folder / "checkpoint.safetensors").keys() == {"state.axes"}


def test_the_cells_of_robust_keep_a_name_of_their_own_and_never_count_for_todays(cli):
    chain, stored = "nnm+bridge_flower.rules:Robust", figures("robust-sweep/results.csv")
    renamed = {"robust": "robust-v2", chain: f"{chain}V2", "bridge-t": "bridge-t"}
    earlier = {renamed[row["algorithm"]]: (row["run"], row["accuracy"]) for row in stored}
    cli("report", "robust-sweep")
    tables = Path("robust-sweep/report/results.md").read_text()
    assert f"| algorithm | {', '.join(earlier)} |" in tables.replace("\\", "")

    for _ in range(2):  # the second time, the list of cells is today's
        cli("sweep", "robust-sweep.toml", "--out", "robust-sweep", "--jobs", "1")
        rows = figures("robust-sweep/results.csv")
        found = {row["algorithm"]: (row["run"], row["accuracy"]) for row in rows}
        assert found.keys() == {"robust", chain, *earlier}
        assert found.items() >= earlier.items()
        assert len({row["run"] for row in rows if row["status"] == "completed"}) == 5


def test_a_stored_config_repeats_its_run(cli):
    cli("run", "defaults/config.toml", "dataset=data/parts.csv", "out=again", "--in-process")
    assert_reaches("again", EXPECTED / "defaults")


def test_a_stored_model_predicts_as_it_did():
    expected = read_json(EXPECTED / "predictions.json")
    trained = load_model(EXPECTED / "module", load_users("task", "task.py:model")())
    predictions = trained(torch.tensor(expected["inputs"]))
    torch.testing.assert_close(predictions, torch.tensor(expected["predictions"]))


def test_a_stored_schema_reads_a_table_as_it_did():
    keys = {"data_schema": "schema.json", "algorithm": "local", "topology": "complete"}
    run = simulate(**keys, dataset="data/0.csv", nodes=1, rounds=1)
    stored = read_json("peers/second-87f0323f-node-0/summary.json")["identity"]
    for key in ("data", "data-schema"):
        assert run.summary["identity"][key] == stored[key]


def test_a_sweep_keeps_its_defaults_and_runs_only_its_missing_cells(cli):
    finished = {path: path.read_bytes() for path in Path("sweep/cells").glob("*/*")}
    cli("report", "sweep")
    assert "bridge-t" in Path("sweep/report/results.md").read_text()
    for _ in range(2):  # the second time, the list of cells is in today's format
        cli("sweep", "sweep.toml", "--out", "sweep", "--jobs", "1")
    assert finished == {path: path.read_bytes() for path in finished}

    found, expected = figures("sweep/results.csv"), figures(EXPECTED / "sweep/results.csv")
    assert {row["run"] for row in found} == {path.name for path in Path("sweep/cells").iterdir()}
    for row in expected:
        del row["run"], row["dataset"]
    assert_holds(found, expected)


def test_the_same_sweep_in_a_new_folder_has_todays_defaults(cli):
    cli("sweep", "sweep.toml", "seed=0", "baselines=false", "--out", "new", "--jobs", "1")
    [row] = figures("new/results.csv")
    assert (row["algorithm"], row["byzantine"], row["faulty_nodes"]) == ("robust", 0, "")


def test_an_audit_is_made_again_from_its_stored_runs(cli):
    with tarfile.open("audit.tar.gz") as packed:
        packed.extractall(filter="data")
    before = read_json("audit/audit.json")
    stored = {path: path.read_bytes() for path in Path("audit/cells").glob("*/summary.json")}
    stored = {path: text for path, text in stored.items() if b'"failed"' not in text}
    cli("audit", "app", "nodes=5", "rounds=3", "--out", "audit", "--jobs", "1")

    assert stored == {path: path.read_bytes() for path in stored}
    now = {defence["name"]: defence for defence in read_json("audit/audit.json")["defences"]}
    for defence in before["defences"]:
        if defence["name"].startswith("Robust"):
            assert not [path for path in stored if path.parent.name in str(now[defence["name"]])]
            assert [path for path in stored if path.parent.name in str(defence)]
        else:
            assert_holds(now[defence["name"]]["clean"], defence["clean"])  # which names its cell
