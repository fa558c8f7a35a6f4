"""What a run does about the keys that nobody set."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from federation import LocalGrid
from flwr.app import Context, RecordDict
from repository import ROOT
from sklearn.datasets import load_digits
from stored_files import read_json

from bridge_flower import ConfigError, simulate
from bridge_flower.common import read_toml
from bridge_flower.devices.fleet.federation_file import read_federation
from bridge_flower.flower.app import client_app, server_app
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.config.reading import read_keys

SMALL = {"nodes": 8, "topology": "complete", "rounds": 2}
ADDRESSES = "[addresses]\n" + "".join(f'{n} = "127.0.0.1:{7000 + n}"\n' for n in range(6))
TASK = """
from torch import nn
from bridge_flower import TorchTask
task = TorchTask(lambda: nn.Linear(64, 10))
"""


def write_sites(folder):
    """Eight sites with three classes each."""
    (x, y), rng = load_digits(return_X_y=True), np.random.default_rng(0)
    holders = {c: [s for s in range(8) if (c - 5 * s // 4) % 10 < 3] for c in range(10)}
    sites = np.array([rng.choice(holders[label]) for label in y])
    Path(folder).mkdir(parents=True)
    for site in range(8):
        np.savez(Path(folder, f"{site}.npz"), x=x[sites == site] / 16, y=y[sites == site])
    return folder


def under_flower(declared, **typed):
    grid = LocalGrid([client_app.app])
    grid.run = SimpleNamespace(primary_task_type="flwr-simulation", override_config=typed)
    server_app.app(grid, Context(1, 1, {}, RecordDict(), declared | typed))
    return read_json(Path(typed.get("out") or typed["resume"], "summary.json"))


def keys_of(app):
    return read_toml(Path(app, "pyproject.toml"))["tool"]["flwr"]["app"]["config"]


@pytest.mark.parametrize(
    ("keys", "attackers"),
    [
        ({}, 0),
        ({"b": 3}, 0),
        ({"attack": "None"}, 0),
        ({"attack": "gaussian"}, 2),
        ({"attack": "alie", "byzantine": 0}, 0),
        ({"attack": "alie", "faulty_links": 1}, 0),
        ({"byzantine": 1}, 1),
        ({"byzantine": "Auto", "attack": "alie"}, 2),
        ({"format": 2}, 2),
    ],
)
def test_nobody_attacks_unless_a_key_says_so(keys, attackers):
    run = simulate(**SMALL, **keys)
    assert (len(run.summary["byzantine"]), len(run.models)) == (attackers, 8 - attackers)


@pytest.mark.parametrize("keys", [{"attack_scale": "worst"}, {"attack_start": 5}])
def test_tuning_an_attack_that_nobody_makes_is_refused(keys):
    with pytest.raises(ConfigError, match="nobody attacks"):
        simulate(**SMALL, **keys)


def test_a_resumed_run_need_not_name_its_attack_again():
    keys = SMALL | {"attack": "alie", "attack_scale": 3}
    longer = simulate(resume=simulate(**keys).out, attack_scale=3, rounds=4)
    np.testing.assert_equal(longer.models, simulate(**keys | {"rounds": 4}).models)
    with pytest.raises(ConfigError, match="attack-scale is 3"):
        simulate(resume=longer.out, attack_scale=4, rounds=6)


def test_the_default_learns_as_well_as_averaging_where_sites_have_few_classes():
    keys = {"dataset": write_sites("sites"), "nodes": 8, "topology": "complete"}
    default, averaged, trimmed = (
        simulate(**keys, **more).summary["accuracy"]["mean"]
        for more in ({}, {"algorithm": "dgd"}, {"algorithm": "bridge-t"})
    )
    assert default > averaged - 0.02 > trimmed


def test_the_demo_and_the_presets_ask_for_their_attack():
    assert make_config(read_keys(ROOT / "simulations")).algorithm == "bridge-t"
    for path in [ROOT / "simulations", *ROOT.glob("strategies/*.toml")]:
        config = make_config(read_keys(path))
        assert config.attack == "gaussian", path
        has_no_defence = path.stem in ("d-get", "gt-sarah", "next")
        assert config.byzantine + config.faulty_links == (0 if has_no_defence else 2), path


@pytest.mark.usefixtures("server")
def test_under_flower_a_new_app_has_attackers_only_if_an_attack_is_named(cli):
    cli("init", "app", "nodes=8", "topology=complete", "rounds=2")
    declared = keys_of("app") | {"task": "app/my_task.py:task"}
    plain = under_flower(declared, out="plain")
    assert (plain["algorithm"], plain["byzantine"]) == ("robust", [])
    assert len(under_flower(declared, attack="gaussian", out="attacked")["byzantine"]) == 2


@pytest.mark.usefixtures("server")
def test_the_demos_keys_do_not_replace_those_of_a_run_that_it_resumes():
    run = simulate(**SMALL, checkpoint_every=1)
    resumed = under_flower(keys_of(ROOT / "simulations"), resume=str(run.out), rounds=3)
    assert (resumed["algorithm"], resumed["byzantine"], resumed["rounds"]) == ("robust", [], 3)


@pytest.mark.parametrize(
    ("head", "algorithm"), [("", "robust"), ("format = 3", "robust"), ("format = 2", "bridge-t")]
)
def test_a_new_federation_has_the_defaults_of_its_format_and_no_attacker(head, algorithm):
    Path("f.toml").write_text(f'{head}\ntopology = "complete"\n{ADDRESSES}')
    plan = read_federation(Path("f.toml")).plan
    assert (plan.config.algorithm, plan.config.byzantine) == (algorithm, 0)


def test_an_unlimited_run_still_learns_after_a_month():
    def rates(keys):
        Path("f.toml").write_text(f'topology = "complete"\n{keys}\n{ADDRESSES}')
        plan = read_federation(Path("f.toml")).plan
        return [plan.rate(round) / plan.rate(0) for round in (125, 30 * 8640, 2**30)]

    assert rates('rounds = "unlimited"') == pytest.approx([0.8, 0.5, 0.5])
    assert rates('rounds = "unlimited"\nschedule = "inverse"')[1] == pytest.approx(500 / 259_700)


def test_the_same_files_in_another_folder_are_the_same_run():
    write_sites("here/sites")
    Path("here/mine.py").write_text(TASK)
    shutil.copytree("here", "there")

    def keys(folder):
        return SMALL | {"dataset": f"{folder}/sites", "task": f"{folder}/mine.py:task"}

    first = simulate(**keys("here"), checkpoint_every=1)
    shutil.rmtree("here")
    resumed = simulate(**keys("there") | {"rounds": 4}, resume=first.out)
    whole = simulate(**keys("there") | {"rounds": 4})
    assert resumed.summary["identity"] == whole.summary["identity"]
    assert str(Path.cwd()) not in str(whole.summary["identity"])
    np.testing.assert_array_equal(resumed.models[0], whole.models[0])

    x, y = np.load("there/sites/0.npz").values()
    np.savez("there/sites/0.npz", x=x / 2, y=y)
    with pytest.raises(ConfigError, match="its data is"):
        simulate(**keys("there") | {"rounds": 6}, resume=first.out)


def test_peers_accept_each_other_wherever_their_files_lie(monkeypatch):
    def digest(folder, table="t.csv"):
        Path(folder).mkdir()
        keys = f'topology = "complete"\ntask = "mine.py:task"\ndataset = "{table}"'
        Path(folder, "f.toml").write_text(f"{keys}\n{ADDRESSES}")
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            return read_federation(Path("f.toml")).run

    assert digest("ann") == digest("bob") != digest("cy", "other.csv")


def test_a_sweep_keeps_its_cells_when_its_files_move(cli):
    write_sites("here/sites")
    Path("s.toml").write_text('nodes = 8\ntopology = "complete"\nrounds = 2\nbaselines = false')
    cli("sweep", "s.toml", "dataset=here/sites", "--jobs", "1")
    Path("here").rename("there")
    assert "1 of them finished" in cli("sweep", "s.toml", "dataset=there/sites", "--dry-run")
