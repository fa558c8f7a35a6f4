"""The paper's experiments at their quick size, on small made-up images in the real layouts."""

import runpy
from itertools import product
from pathlib import Path

import pytest
from image_files import random_samples, write_cifar_images, write_idx
from repository import ROOT
from sweeping import swept

from bridge_flower.data.datasets import load_dataset
from bridge_flower.data.samples import Dataset
from bridge_flower.lab.report.study import read_study
from bridge_flower.lab.sweep.grid import read_grid
from bridge_flower.runtime.config.keys import make_config

OF_ROBUST = ["yardstick.toml", "held-out.toml", "backdoors.toml", "sparse.toml"]
OTHERS = {
    ROOT / "simulations" / name
    for name in ("pyproject.toml", "standard.toml", "private.toml", *OF_ROBUST)
}
EXPERIMENTS = sorted(set(ROOT.glob("simulations/*.toml")) - OTHERS)


@pytest.mark.parametrize("file", EXPERIMENTS, ids=lambda file: file.stem)
def test_an_experiment_runs_on_the_papers_network_and_is_described(file):
    Path("simulations").symlink_to(ROOT / "simulations")
    text = file.read_text()
    if '"cifar10"' in text:
        write_cifar_images("data", Dataset(*(random_samples(n, (3, 32, 32)) for n in (100, 10))))
    elif '"mnist"' in text:
        write_idx("data", Dataset(*(random_samples(n, (1, 28, 28)) for n in (200, 10))))

    study = read_study(swept(text, *["data-dir=data"] * Path("data").exists(), quick=True))
    assert {run.status for run in study.runs + study.baselines} == {"completed"}
    assert {(r.keys["nodes"], r.keys["edge-probability"], r.keys["b"]) for r in study.runs} == {
        (50, 0.5, 2),
        (50, 0.5, 4),
    }
    assert f"simulations/{file.name}" in (ROOT / "docs/results.md").read_text()


@pytest.mark.parametrize("name", OF_ROBUST)
def test_a_sweep_of_robust_has_valid_keys_and_as_many_attackers_as_b(name):
    Path("simulations").symlink_to(ROOT / "simulations")
    configs = list(map(make_config, read_grid(Path("simulations", name))))
    assert {config.byzantine - config.b for config in configs} == {0}
    assert len({config.b for config in configs}) > 1
    page = "docs/results.md" if name == "sparse.toml" else "docs/robust.md"
    assert f"simulations/{name}" in (ROOT / page).read_text()


def test_the_sweep_of_privacy_has_every_cell_of_its_table():
    configs = map(make_config, read_grid(ROOT / "simulations/private.toml"))
    assert {(c.algorithm, c.epsilon, c.attack == "none") for c in configs} == set(
        product(["robust", "bridge-t", "dgd"], ["off", 1, 3, 8], [True, False])
    )
    assert "simulations/private.toml" in (ROOT / "docs/security.md").read_text()


def test_the_ios_table_shows_a_defence_holding_where_the_mean_falls():
    script = runpy.run_path(str(ROOT / "scripts/ios_table.py"))
    data = script["centred"](load_dataset("digits"))

    def accuracy(algorithm, attack):
        return script["accuracy"](data, algorithm, attack, iid=True, steps=30, start=0)

    assert accuracy("step-first+dgd", "gaussian") < 30
    for attack in ("none", *script["ATTACKS"]):
        assert accuracy("ios-original", attack) > 80
    assert accuracy("their-krum", "none") > 70
