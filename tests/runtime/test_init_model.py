"""Runs that start from a trained model."""

from pathlib import Path

import numpy as np
import pytest
import torch
from federation import LocalGrid
from flwr.app import Context, RecordDict
from repository import TESTS
from safetensors.numpy import load_file, save_file
from safetensors.torch import save_model

from bridge_flower import ConfigError, load_model, simulate
from bridge_flower.flower.app import client_app, server_app
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.results.folder import RunFolder

KEYS = {
    "algorithm": "bridge-t",
    "nodes": 5,
    "topology": "complete",
    "b": 1,
    "byzantine": 0,
    "rounds": 5,
    "eval-samples": 0,
}
TASK = """
from torch import nn
from bridge_flower import TorchTask

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.z, self.m, self.a = nn.Linear(64, 10), nn.Linear(10, 10), nn.Linear(10, 10)
        self.m.requires_grad_(False)

    def forward(self, x):
        return self.a(self.m(self.z(x.flatten(1))))

task = TorchTask(model=Net)
"""


def initial(**keys):
    return make_plan(make_config(KEYS, keys)).initial()


@pytest.mark.usefixtures("server")
def test_a_run_starts_from_another_in_process_and_under_flower():
    trained = simulate(**KEYS | {"rounds": 50})
    here = simulate(**KEYS, init_model=trained.out)
    rows = RunFolder(here.out).rows()
    assert rows[0].accuracy == pytest.approx(trained.summary["accuracy"]["mean"], abs=0.05)
    assert rows[0].accuracy > 0.7

    keys = KEYS | {"init-model": str(trained.out / "models.safetensors"), "out": "flower"}
    server_app.app(LocalGrid([client_app.app] * 2), Context(1, 1, {}, RecordDict(), keys))
    np.testing.assert_array_equal(load_file("flower/models.safetensors")["3"], here.models[3])


@pytest.mark.parametrize("topology", ["complete", "server"])
@pytest.mark.parametrize("app", ["numpy-app", "legacy-app"])
def test_an_app_starts_from_a_trained_model(app, topology):
    keys = {"app": TESTS / "apps" / app, "topology": topology, "rounds": 2}
    keys |= {"algorithm": "bridge-t", "nodes": 5, "b": 1, "byzantine": 0}
    trained = simulate(**keys).out
    first, second, last = RunFolder(trained).rows()
    start, following, _ = RunFolder(simulate(**keys, init_model=trained).out).rows()
    assert start.loss == pytest.approx(last.loss, rel=0.05)
    assert following.loss < second.loss
    assert last.loss < 0.9 * first.loss


def test_a_built_in_model_starts_from_a_modules_weights():
    trained = simulate(**KEYS)
    save_model(load_model(trained.out, torch.nn.Linear(64, 10)), "m.safetensors")
    np.testing.assert_array_equal(initial(init_model="m.safetensors"), trained.models[0])


def test_a_tasks_module_is_filled_by_name_and_frozen_weights_must_agree():
    Path("net.py").write_text(TASK)
    exec(TASK, names := {})
    trained = simulate(**KEYS, task="net.py:task")
    save_model(load_model(trained.out, names["Net"]()), "m.safetensors")
    found = initial(task="net.py:task", init_model="m.safetensors")
    np.testing.assert_array_equal(found, trained.models[0])

    save_model(names["Net"](), "m.safetensors")
    with pytest.raises(ConfigError, match="which is frozen"):
        initial(task="net.py:task", init_model="m.safetensors")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "there is no file"),
        (b"PK\3\4 a pickle of torch.save", "cannot read"),
        ({"0": np.ones(7)}, "has 7 parameters, and this run's model has 650"),
        ({"0": np.full(650, 1e300)}, "NaN or infinity"),
        ({"weight": np.ones((64, 10)), "bias": np.ones(10)}, r"\[64, 10\], where .* \[10, 64\]"),
        ({"weight": np.ones((10, 64))}, "has 1 arrays"),
    ],
)
def test_an_unfit_file_is_explained(content, words):
    if isinstance(content, dict):
        save_file(content, "m")
    elif content:
        Path("m").write_bytes(content)
    with pytest.raises(ConfigError, match=words):
        simulate(**KEYS, init_model="m")
    assert not Path("runs").exists()


def test_a_simulation_cannot_be_unlimited():
    for overlay in ("relay", "direct"):
        with pytest.raises(ConfigError, match="is for `bridge-flower peer`"):
            simulate(rounds="unlimited", overlay=overlay)
