"""The command as users run it. The tests marked `flower` go through a SuperLink and Ray."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from processes import command
from repository import ROOT
from safetensors.numpy import load_file
from typer.testing import CliRunner

from bridge_flower import simulate
from bridge_flower.cli import app


def summary(out):
    return json.loads(Path(out, "summary.json").read_text())


def test_a_run_in_process_reports_and_writes_its_results():
    Path("mine.toml").write_text('algorithm = "bridge-m"\nrounds = 5\n')
    done = command("run", "mine.toml", "rounds=40", "byzantine=3,17")

    [out] = Path("runs").iterdir()
    assert done.returncode == 0
    assert f"{summary(out)['accuracy']['mean']:.1%} mean" in done.stdout
    assert f"Results    {out}" in done.stdout
    assert "Round 40/40: accuracy" in done.stderr
    assert (summary(out)["algorithm"], summary(out)["byzantine"]) == ("bridge-m", [3, 17])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["round=5"], "There is no key 'round'"),
        (["b=two"], "b='two' is not valid"),
        (["algorithm=bridge-b", "b=9"], "needs 37 neighbours"),
        (["dataset=mnist", "data-dir=nowhere"], "There is no mnist in"),
        (["missing.toml"], "Cannot read missing.toml"),
        (["hosts=2", "--in-process"], "needs Flower"),
        (["--flower", "--in-process"], "exclude each other"),
        (["overlay=direct", "nodes=999", "hosts=999", "topology=ring-lattice"], "to run at once"),
        (["staleness=3", "overlay=direct"], "for real devices"),
        (["--resume", "nowhere"], "holds no run"),
        (["out=."], "never overwritten"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(arguments, words):
    Path("precious").touch()
    done = command("run", *arguments)
    assert done.returncode == 2
    [line] = done.stderr.splitlines()
    assert words in line
    assert list(Path().iterdir()) == [Path("precious")]


def test_divergence_has_an_exit_code_and_names_the_learning_rate():
    done = command("run", "algorithm=bridge-t", "learning-rate=50", "--in-process")
    assert done.returncode == 3
    assert "Lower learning-rate, which is 50" in done.stderr


def test_the_keys_and_the_version_can_be_asked_for():
    assert "edge-probability" in command("run", "--keys").stdout
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert command("--version").stdout.strip() == project["project"]["version"]


def test_the_bench_times_every_rule_beside_its_rivals():
    done = command("bench", "rules", "--parameters", "300", "--repeats", "1", "--json")
    rules = json.loads(done.stdout)["rules"]
    assert list(rules) == ["TrimmedMean", "Median", "Krum", "Bulyan"]
    for costs in rules.values():
        assert {"bridge-flower", "one read", "Flower", "NumPy"} <= set(costs)
        assert all(cost["seconds"] > 0 for cost in costs.values())
    assert {"ByzFL", "ByzFL, torch"} <= set(rules["Krum"])


def test_the_bench_of_replies_prints_a_table():
    done = command("bench", "replies", "--neighbours", "3", "--b", "1", "--repeats", "1")
    assert done.returncode == 0
    assert done.stdout.count("×") == 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "--address", "127.0.0.1:1", "--in-process"], "uses no cluster"),
        (["run", "--address", "127.0.0.1:1", "overlay=direct"], "Use overlay=relay"),
        (["run", "--address", "ray://127.0.0.1:1"], "starts on a machine of the cluster"),
        (["run", "--address", "nowhere"], "Write HOST:PORT"),
        (["run", "device=cuda:99"], "torch finds"),
        (["bench", "host", "--data-dir", "."], "There is no mnist"),
    ],
)
def test_what_cannot_run_here_is_refused_before_anything_starts(arguments, words):
    done = CliRunner().invoke(app, arguments)
    assert (done.exit_code, words in done.stderr) == (2, True)
    assert not list(Path().iterdir())


def test_a_bench_too_large_for_the_machine_is_refused():
    done = command("bench", "--parameters", str(10**13))
    assert (done.returncode, "GB of memory" in done.stderr) == (2, True)


@pytest.mark.flower
def test_through_flower_paths_and_attacks_are_the_users_and_the_result_is_simulates():
    Path("my_attack.py").write_text("def lie(view):\n    return -3 * view.own\n")
    done = command("run", "attack=my_attack:lie", "rounds=20", "out=here", "--flower")
    assert done.returncode == 0, done.stderr

    expected = simulate(attack="my_attack:lie", rounds=20)
    assert summary("here")["accuracy"] == expected.summary["accuracy"]
    models = load_file("here/models.safetensors")
    assert len(models) == 48
    for node, w in expected.models.items():
        np.testing.assert_array_equal(models[str(node)], w)


@pytest.mark.flower
def test_a_failure_inside_flower_is_the_commands_failure():
    Path("my_bug.py").write_text("def lie(view):\n    raise KeyError('a typo')\n")
    done = command("run", "attack=my_bug:lie", "out=here", "--flower")
    assert done.returncode == 1
    log = Path("here/flower.log").absolute()
    assert (
        done.stderr.splitlines()[-1]
        == f"Error: Host 0 failed: it is an error ('a typo'). See {log}."
    )
    assert summary("here")["status"] == "failed"
    assert "my_bug.py" in Path("here/flower.log").read_text()
