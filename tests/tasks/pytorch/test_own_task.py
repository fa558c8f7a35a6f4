"""The user's own module, loss and data, the app that `init` writes, and `load_model`."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from federation import LocalGrid
from flwr.app import Context, RecordDict
from safetensors.numpy import load_file
from torch import nn

from bridge_flower import ConfigError, load_model, simulate
from bridge_flower.data.datasets import load_dataset
from bridge_flower.flower.app import client_app, server_app
from bridge_flower.lab.starter import write_starter
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.tasks.torch_task import find_task

SMALL = {"algorithm": "bridge-t", "nodes": 6, "topology": "complete", "b": 1, "byzantine": [5]}
TASKS = """
import torch
from torch import nn
from bridge_flower import TorchTask

def points():
    x = torch.randn(900, 2, generator=torch.Generator().manual_seed(1))
    y = (x[:, 0] * x[:, 1] > 0).long()
    return torch.utils.data.TensorDataset(x[:600], y[:600]), (x[600:], y[600:])

def network(outputs=2):
    layers = nn.Linear(2, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1)
    module = nn.Sequential(*layers, nn.Linear(16, outputs))
    module[0].bias.requires_grad_(False)
    return module

def line():
    x = torch.linspace(-1, 1, 60)[:, None]
    return (x, 3 * x + 1), (x, 3 * x + 1)

quadrants = TorchTask(network, data=points)
one_logit = TorchTask(lambda: network(1), data=points)
absolute = TorchTask(lambda: nn.Linear(1, 1), nn.L1Loss(), line)
too_wide = TorchTask(lambda: nn.Linear(1, 3), data=line)
made = network()
broken = TorchTask(network, data=lambda: 1 / 0)
bad_loss = TorchTask(network, lambda output, y: output.nothing, points)
"""


@pytest.fixture
def tasks():
    Path("tasks.py").write_text(TASKS)
    return runpy.run_path("tasks.py")


@pytest.mark.parametrize(("name", "outputs"), [("quadrants", 2), ("one_logit", 1)])
def test_a_loaded_module_scores_as_its_node_did(tasks, name, outputs):
    keys = SMALL | {"learning_rate": 0.5, "eval_every": 80, "rounds": 80}
    result = simulate(task=f"tasks.py:{name}", **keys)
    x, y = tasks["points"]()[1]

    def accuracy(node):
        scores = load_model(result.out, tasks["network"](outputs), node)(x)
        guesses = scores.argmax(1) if outputs == 2 else scores[:, 0] > 0
        return float((guesses == y).float().mean())

    reached = [accuracy(node) for node in range(5)]
    assert np.mean(reached) > 0.8  # a line reaches about half
    assert np.mean(reached) == pytest.approx(result.summary["accuracy"]["mean"])


def test_the_built_in_mlp_loads_into_the_torch_module_that_it_stands_for():
    run = simulate(model="mlp", nodes=5, topology="complete", b=1, byzantine=0, rounds=20)
    layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    test = load_dataset("digits").test
    x, y = map(torch.from_numpy, test.take(np.arange(len(test))))
    right = [(load_model(run.out, layers, n)(x).argmax(1) == y).double().mean() for n in range(5)]
    assert np.mean(right) == pytest.approx(run.summary["accuracy"]["mean"])


def test_a_step_follows_the_users_loss(tasks):
    keys = {"task": "tasks.py:absolute", "batch_size": 0, "weight_decay": 0.0, **SMALL}
    task = make_plan(make_config(keys)).task
    x = task.data.train.inputs[task.shards[0]]
    below = np.array([3, 0], np.float32)  # every residual is −1
    assert task.objective(0, 0).gradient(below) == pytest.approx([-x.mean(), -1])
    assert task.objective(0, 0).loss(below) == pytest.approx(1)


@pytest.mark.usefixtures("server")
def test_dropout_and_batch_norm_give_the_same_bits_on_three_hosts(tasks):
    keys = SMALL | {"task": "tasks.py:quadrants", "rounds": 4, "byzantine": 1}
    context = Context(1, 1, {}, RecordDict(), keys | {"out": "apart"})
    server_app.app(LocalGrid([client_app.app] * 3), context)
    together = simulate(**keys).out
    for name in ("models.safetensors", "module.safetensors"):
        np.testing.assert_equal(load_file(f"apart/{name}"), load_file(together / name))


def test_a_run_leaves_torchs_generator_alone(tasks):
    find_task("tasks.py:quadrants")  # the file draws when it is imported
    before = torch.get_rng_state()
    simulate(task="tasks.py:quadrants", rounds=1, **SMALL)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"task": "tasks.py:too_wide"}, "3 outputs for a sample, but the data has 1 number"),
        ({"task": "tasks.py:made"}, "Give a class or a function"),
        ({"task": "tasks.py:broken"}, r"data failed at tasks.py:\d+ \(ZeroDivisionError"),
        ({"task": "tasks.py:bad_loss"}, r"loss failed at tasks.py:\d+ \(AttributeError"),
        ({"task": "tasks.py:network"}, r"on samples of shape \(1, 8, 8\), failed"),
        ({"task": "tasks.py:absent"}, "Cannot load task"),
        ({"task": "tasks.py:quadrants", "dataset": "mnist"}, "has data of its own"),
        ({"task": "tasks.py:absolute", "attack": "backdoor"}, "A backdoor needs classes"),
    ],
)
def test_a_task_that_cannot_run_is_refused_before_any_result(tasks, keys, words):
    with pytest.raises(ConfigError, match=words):
        simulate(**keys, **SMALL)
    assert not Path("runs").exists()


def test_a_loaded_regression_speaks_in_the_tables_units():
    area = np.random.default_rng(0).uniform(30, 200, 300)
    lines = (f"{a},{2500 * a + 40_000}\n" for a in area)
    Path("houses.csv").write_text("area,price\n" + "".join(lines))
    result = simulate(dataset="houses.csv", label="price", **SMALL)
    model = load_model(result.out, nn.Linear(1, 1))
    assert model(torch.tensor([[100.0]])).item() == pytest.approx(290_000, rel=1e-3)


def test_a_built_in_model_loads_and_a_module_that_does_not_fit_is_refused():
    run = simulate(rounds=2, **SMALL)
    module = load_model(run.out, nn.Linear(64, 10), node=3)
    assert (nn.utils.parameters_to_vector(module.parameters()).detach() == run.models[3]).all()
    with pytest.raises(ConfigError, match="650 parameters; the module, 65"):
        load_model(run.out, nn.Linear(64, 1))
    with pytest.raises(ConfigError, match="no model of node 5"):
        load_model(run.out, module, node=5)
    with pytest.raises(ConfigError, match="Give a finished run's folder"):
        load_model("nowhere", module)


def test_init_writes_nothing_over_files_or_for_keys_that_cannot_run():
    Path("full").mkdir()
    Path("full/my_task.py").write_text("mine")
    with pytest.raises(ConfigError, match="not empty"):
        write_starter(Path("full"), {})
    with pytest.raises(ConfigError, match="absent"):
        write_starter(Path("new"), {"dataset": "absent.csv"})
    assert Path("full/my_task.py").read_text() == "mine"
    assert not Path("new").exists()
