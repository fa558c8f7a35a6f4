"""The bundled app in Flower's simulation engine."""

import json
import tomllib
from pathlib import Path

import pytest
from placements import assert_same
from repository import ROOT

from bridge_flower import simulate
from bridge_flower.flower.bundled.launcher import federation, flwr_run
from bridge_flower.runtime.config.keys import DEMO
from bridge_flower.runtime.results.folder import RunFolder


def flwr(*arguments):
    with (
        Path("log").open("wb") as log,
        flwr_run([str(ROOT / "simulations"), *arguments], log) as flower,
    ):
        flower.wait(600)
    assert "Results are in" in Path("log").read_text(), Path("log").read_text()
    [out] = Path("runs").iterdir()
    return RunFolder(out)


@pytest.mark.flower
def test_flwr_run_with_no_flag_learns_on_flowers_two_supernodes():
    folder = flwr()
    assert "SuperNodes: 2" in Path("log").read_text()
    assert json.loads((folder.path / "summary.json").read_text())["accuracy"]["mean"] >= 0.9
    assert_same(folder, simulate(algorithm="bridge-t", attack="gaussian", byzantine=2))


@pytest.mark.flower
def test_hosts_talk_directly_in_rays_simulation():
    keys = "overlay='direct' rounds=20 eval-every=10"
    assert_same(flwr("-c", keys, *federation(2)), simulate(**DEMO, rounds=20, eval_every=10))


@pytest.mark.flower
@pytest.mark.slow
def test_direct_hosts_that_cannot_run_at_once_are_refused():
    with pytest.raises(AssertionError, match="needs all 40 hosts to run at once"):
        flwr("-c", "overlay='direct'", *federation(40))


@pytest.mark.flower
@pytest.mark.slow
def test_flwr_run_takes_a_preset_on_one_supernode_for_each_node():
    keys = (ROOT / "strategies/bridge-m.toml").read_text() + "rounds = 5\n"
    Path("keys.toml").write_text(keys)
    assert_same(flwr("-c", "keys.toml", *federation(50)), simulate(**tomllib.loads(keys)))
    assert "SuperNodes: 50" in Path("log").read_text()
