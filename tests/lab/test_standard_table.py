"""`simulations/standard.toml`, on small made-up images, and its app."""

import runpy
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from image_files import random_samples, write_idx
from repository import ROOT
from sklearn.metrics import recall_score
from sweeping import swept

from bridge_flower import simulate
from bridge_flower.data.samples import Dataset
from bridge_flower.lab.report.panels import arrange
from bridge_flower.lab.report.study import read_study
from bridge_flower.lab.sweep.grid import read_grid
from bridge_flower.runtime.config.keys import make_config

SIMULATIONS = ROOT / "simulations"
STANDARD, APP = SIMULATIONS / "standard.toml", SIMULATIONS / "adam-app"


@pytest.fixture(autouse=True)
def _data():
    Path("simulations").symlink_to(SIMULATIONS)
    write_idx("images", Dataset(*(random_samples(n, (1, 28, 28)) for n in (600, 10))))


def test_every_setting_runs_and_has_a_row_of_its_own():
    changes = "data-dir=images", "attack-scale=auto", "baselines=false", "nodes=12", "b=1"
    study = read_study(swept(STANDARD.read_text(), *changes, "byzantine=1", quick=True))
    assert {run.status for run in study.runs} == {"completed"}
    assert not any("no effect" in text for run in study.runs for text in run.summary["warnings"])
    settings = [panel.setting for panel in arrange(study.runs)]
    assert len(settings) == len(study.runs)
    for words in product(
        ["model=linear", "model=mlp", "model=cnn", "app=adam-app"],
        ["partition=iid", "partition=dirichlet", "partition=one-class"],
        ["topology=erdos-renyi", "topology=server"],
    ):
        assert any(all(word in setting for word in words) for setting in settings), words
    assert not any(
        "model=" in setting or "data" in setting for setting in settings if "app=" in setting
    )


def test_every_attack_is_searched_and_the_app_gets_the_sweeps_data():
    changes = ["dataset=fashion-mnist", "data-dir=images", "seed=0", "algorithm=robust"]
    configs = [make_config(keys) for keys in read_grid(STANDARD, changes)]
    assert {config.attack_scale for config in configs} == {"worst"}
    assert {config.app_config.rpartition(",")[0] for config in configs if config.app} == {
        f"data-dir={Path('images').absolute()},dataset=fashion-mnist"
    }
    assert {config.dataset for config in configs if not config.app} == {"fashion-mnist"}


def test_the_apps_partitions():
    share = runpy.run_path(APP / "adam_mlp/task.py")["training_data"]
    config = {"data-dir": "images", "dataset": "mnist", "dirichlet-alpha": 0.1, "partition-seed": 0}

    def labels(partition, most=0):
        keys = config | {"partition": partition, "samples-per-node": most}
        return [share(keys, node, 20)[1].tolist() for node in range(20)]

    for partition in ("iid", "dirichlet", "one-class"):
        assert np.bincount(np.concatenate(labels(partition))).tolist() == [60] * 10
    assert [set(own) for own in labels("one-class")] == [{node % 10} for node in range(20)]
    classes = {
        name: np.mean([len(set(own)) for own in labels(name)]) for name in ("iid", "dirichlet")
    }
    assert classes["iid"] > 9 > 5 > classes["dirichlet"]
    assert set(map(len, labels("iid", most=7))) == {7}


def test_the_apps_trusted_images_are_even_over_the_classes_and_no_node_holds_them():
    task = runpy.run_path(APP / "adam_mlp/task.py")
    config = {"data-dir": "images", "dataset": "mnist", "dirichlet-alpha": 0.1, "partition-seed": 0}
    config |= {"partition": "iid", "samples-per-node": 20, "trusted-samples": 25}
    x, y = task["trusted_data"](config, 20)
    held = torch.cat([task["training_data"](config, node, 20)[0] for node in range(20)])
    assert y.bincount().tolist() == [3] * 5 + [2] * 5
    assert len(torch.cat([held, x]).unique(dim=0)) == 20 * 20 + 25
    with pytest.raises(ValueError, match="Lower it, or samples-per-node"):
        task["trusted_data"](config | {"samples-per-node": 0}, 20)


def test_the_apps_scores_are_those_of_its_network():
    task = runpy.run_path(APP / "adam_mlp/task.py")
    x = torch.randn(500, 1, 28, 28, generator=torch.manual_seed(0))
    for net in task["network"](), task["network"]():
        predicted = net(x).argmax(1)
        y = torch.where(torch.arange(500) < 100, predicted.roll(1), predicted)
        found = task["scores"](ArrayRecord(net.state_dict()), x, y)
        recalls = recall_score(y, predicted, labels=y.unique(), average=None)
        assert found["worst_recall"] == pytest.approx(recalls.min())
        assert found["loss"] == torch.nn.functional.cross_entropy(net(x), y).item()


def test_the_app_learns_mnist_and_takes_a_backdoor(mnist_dir):
    keys = {"app": APP, "app-config": {"data-dir": mnist_dir}, "topology": "server", "nodes": 4}
    keys |= {"algorithm": "dgd", "byzantine": 1, "attack": "backdoor", "attack-scale": 4}
    summary = simulate(**keys, rounds=5, eval_every=5).summary
    assert summary["accuracy"]["mean"] > 0.7
    assert summary["backdoor_success"] > 0.7
