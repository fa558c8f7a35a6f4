"""A simulation with trusted samples ends by repairing its models."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from placements import assert_same, run_on
from repairs import figures_of, halving_fixture  # noqa: F401
from safetensors.numpy import load_file
from torch import nn

from bridge_flower import load_model, simulate
from bridge_flower.lab.sweep.cells import make_cells
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.tasks.repair import unlearning

KEYS = {"nodes": 5, "topology": "complete", "b": 1, "model": "softmax", "rounds": 6, "trusted": 50}
STAR = KEYS | {"topology": "server"}


def trained(**keys):
    return simulate(**keys, repair=False).models


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_backdoor_that_gets_past_the_screening_is_gone_after_the_repair():
    attack = {"byzantine": 3, "attack": "backdoor", "attack-scale": 1, "trigger": "repairs:marked"}
    keys = STAR | attack | {"rounds": 80, "trusted": 300}
    kept, result = trained(**keys)["server"], simulate(**keys)
    (accuracy, success), after = figures_of(kept), figures_of(result.models["server"])
    assert success > 0.8
    assert after[1] < 0.1
    assert after[0] > accuracy - 0.02

    summary, repair = result.summary, result.summary["repair"]
    assert (repair["accuracy_before"], summary["backdoor_success_before_repair"]) == pytest.approx(
        (accuracy, success)
    )
    assert (summary["accuracy"]["mean"], summary["backdoor_success"]) == pytest.approx(after)
    np.testing.assert_equal(load_file(result.out / "unrepaired/models.safetensors")["server"], kept)


def test_each_honest_node_has_its_model_repaired_on_its_own_samples(halving):
    keys = KEYS | {"trusted": "own", "local-samples": 130, "byzantine": 1}
    result = simulate(**keys)
    np.testing.assert_equal(result.models, {node: w / 2 for node, w in trained(**keys).items()})
    assert halving == [130] * 4
    assert result.summary["repair"].items() >= {"models": 4, "repaired": 4}.items()
    assert [row.round for row in RunFolder(result.out).rows()][-3:] == [5, 6, 6]


def test_without_trusted_samples_or_with_repair_false_nothing_is_repaired(halving):
    for keys in {"trusted": 0}, {"repair": False}:
        result = simulate(**STAR | keys)
        assert "repair" not in result.summary
        assert not (result.out / "unrepaired").exists()
    assert not halving
    grid = [STAR | {"trusted": count, "repair": on} for count in (0, 50) for on in (False, True)]
    assert len({cell.run for cell in make_cells(grid, baselines=False)}) == 3


@pytest.mark.usefixtures("halving", "server")
def test_neither_hosts_nor_an_extension_change_the_result():
    whole = simulate(**KEYS)
    assert_same(run_on(2, **KEYS)[0], whole)
    simulate(**KEYS | {"rounds": 3}, out="short")
    assert_same(RunFolder(simulate(resume="short", rounds=6).out), whole)

    np.testing.assert_equal(trained(resume="short", rounds=7), trained(**KEYS | {"rounds": 7}))
    assert not Path("short/unrepaired").exists()


def test_a_run_that_is_stopped_in_its_repair_keeps_its_models_and_resumes(halving, monkeypatch):
    def stop(*_, seed):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(unlearning, "repair", stop)
        with pytest.raises(KeyboardInterrupt):
            simulate(**STAR, out="cut")
    np.testing.assert_equal(load_file("cut/unrepaired/models.safetensors"), trained(**STAR))
    assert_same(RunFolder(simulate(resume="cut").out), simulate(**STAR))


def test_a_cost_of_over_two_points_is_a_warning(monkeypatch):
    def forget_the_zeros(module, samples, seed):
        [*module.parameters()][-1].data[0] = -99
        return unlearning.Repair(module, 1, 1)

    monkeypatch.setattr(unlearning, "repair", forget_the_zeros)
    with pytest.warns(UserWarning, match="The repair cost") as caught:
        result = simulate(**STAR | {"rounds": 30})
    before, after = trained(**STAR | {"rounds": 30})["server"], result.models["server"]
    cost = 100 * (figures_of(before)[0] - figures_of(after)[0])
    assert f"cost {cost:.1f} points" in str(caught[0].message)


def test_a_model_that_cannot_be_repaired_is_kept_and_the_result_says_why(monkeypatch, cli):
    def reason(**keys):
        with pytest.warns(UserWarning, match="Backdoors were not removed"):
            result = simulate(**keys)
        np.testing.assert_equal(result.models, trained(**keys))
        assert result.summary["repair"]["repaired"] == 0
        assert not (result.out / "unrepaired").exists()
        return result.summary["repair"]["reason"]

    x = np.random.default_rng(0).random((300, 3))
    np.savez("line.npz", x=x, y=x @ [1, 2, 3])
    assert "needs classes" in reason(**STAR | {"dataset": "line.npz", "model": "linear"})

    monkeypatch.setattr(unlearning, "repair", lambda *_, seed: 1 / 0)
    assert "ZeroDivisionError" in reason(**STAR)

    # Importing it anew also rebinds its parent's attribute, which later tests patch through.
    package = importlib.import_module("bridge_flower.tasks.pytorch")
    monkeypatch.setattr("bridge_flower.tasks.pytorch", package)
    for name in [name for name in sys.modules if name.startswith(package.__name__)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torch", None)
    output = " ".join(cli("run", *(f"{key}={value}" for key, value in STAR.items())).split())
    assert "Repair Backdoors were not removed. The repair needs" in output


def normalised():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.BatchNorm1d(10))


@pytest.mark.filterwarnings("ignore:The repair cost")
@pytest.mark.usefixtures("halving")
def test_load_model_gives_a_users_module_as_it_was_repaired_and_as_it_was_trained():
    keys = {key: value for key, value in STAR.items() if key != "model"}
    out = simulate(**keys, task=f"{__file__}:normalised").out
    new, old = (load_model(folder, normalised()) for folder in (out, out / "unrepaired"))
    torch.testing.assert_close([*new.parameters()], [each / 2 for each in old.parameters()])
    torch.testing.assert_close([*new.buffers()], [*old.buffers()])
    assert new[2].running_mean.any()
