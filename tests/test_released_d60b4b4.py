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
    MODEL_TOLERANCE,
    assert_holds,
    assert_reaches,
    assert_went_on,
    figures,
    mark,
    read_json,
)

from bridge_flower import ConfigError, load_model, simulate
from bridge_flower.common import Clock, load_users
from bridge_flower.runtime.config.keys import make_config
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
        ("robust", TABLE),
        ("module", TABLE | {"task": "task.py:task"}),
        ("app-star", {"app": "app"}),
        ("app-graph", {"app": "app"}),
    ],
)
def test_an_interrupted_run_goes_on_from_its_checkpoint(name, moved):
    mark(name)
    simulate(resume=name, **moved)
    # Under `robust`, the release's own models differ by 1.1e-5 between a Xeon and an EPYC.
    tolerance = 5 * MODEL_TOLERANCE if name == "robust" else MODEL_TOLERANCE
    assert_reaches(name, EXPECTED / name, marked=True, tolerance=tolerance)


@pytest.mark.parametrize("name", ["robust-v1", "robust-v1-star"])
def test_a_run_of_removed_methods_is_reported_and_goes_on_under_their_successors(cli, caplog, name):
    removed, report = "robust-v1 and exclude-v1", Path(name, "report/results.md")
    cli("report", name, "--no-baselines")
    assert "robust-v1" in report.read_text()
    with pytest.raises(ConfigError, match="Write algorithm=robust\\."):
        simulate(resume=name, algorithm="robust-v1")

    simulate(resume=name)
    assert_went_on(name, STORED / name, removed, 10)
    simulate(resume=name, rounds=22)
    assert_went_on(name, STORED / name, removed, 10)
    assert caplog.text.count(removed) == 1
    cli("report", name, "--no-baselines")
    assert "first rounds were under robust-v1" in report.read_text()


def test_a_run_of_a_removed_method_goes_on_from_its_very_models():
    keys = {"nodes": 4, "topology": "complete", "b": 1, "byzantine": 1, "batch-size": 8}
    plan = make_plan(make_config(keys | {"detect": "exclude", "rounds": 20}))
    host, stored = plan.host(plan.nodes), load_file("robust-v1/checkpoint.safetensors")
    for node, state in host.states.items():
        state |= {name: stored[f"state.{name}"][node] for name in state.keys() - {"axes"}}
    host.clock = Clock(10)
    for _ in range(10):
        host.step({})

    for node, w in simulate(resume="robust-v1").models.items():
        np.testing.assert_array_equal(w, host.states[node]["w"])
    assert "state.trail" not in load_file("robust-v1/checkpoint.safetensors")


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
        assert_holds(now[defence["name"]]["clean"], defence["clean"])  # which names its cell
