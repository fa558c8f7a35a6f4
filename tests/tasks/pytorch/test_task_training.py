"""How a user's module is trained: its optimiser, its data, its frozen parts and its BatchNorm."""

import pickle
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import own_tasks
import pytest
import torch
from hosts import advance, trained
from own_tasks import ALONE, SMALL, Rows, network, normal, normalised, points, rows_of
from placements import run_on
from planned_tasks import (
    named_fixture,  # noqa: F401
    planned,
)
from repository import ROOT
from resuming import interrupted
from safetensors.numpy import load_file
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from bridge_flower import ConfigError, load_model, simulate
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.config.reading import read_keys
from bridge_flower.runtime.planning.make import make_plan, plan_without_data
from bridge_flower.tasks.saved.module_file import read_parts


def from_start(plan, module):
    vector_to_parameters(torch.tensor(plan.initial()), module.parameters())
    return module


@pytest.mark.parametrize(
    ("name", "keys", "make"),
    [
        (
            "plain",
            {"optimizer": "adamw"},
            lambda m: torch.optim.AdamW(m.parameters(), 0.02, weight_decay=0.3),
        ),
        (
            "plain",
            {"optimizer": "adam"},
            lambda m: torch.optim.Adam(m.parameters(), 0.02, weight_decay=0.3),
        ),
        ("grouped", {}, own_tasks.in_groups),
        ("adagrad", {}, lambda m: torch.optim.Adagrad(m.parameters())),
        ("adagrad", {"learning-rate": 0.1}, lambda m: torch.optim.Adagrad(m.parameters(), 0.1)),
        ("nadam", {}, lambda m: torch.optim.NAdam(m.parameters(), 0.02)),
        ("lbfgs", {"batch-size": 0}, lambda m: torch.optim.LBFGS(m.parameters(), 0.1, 2)),
    ],
)
def test_one_node_alone_matches_a_plain_torch_loop(name, keys, make):
    if "optimizer" in keys:
        keys = keys | {"learning-rate": 0.02, "weight-decay": 0.3}
    plan, host = trained(
        ALONE | keys | {"task": f"own_tasks:{name}", "rounds": 6, "local-steps": 2}
    )
    optimiser, (x, y) = make(module := from_start(plan, network())), points()[0]

    def loss():
        optimiser.zero_grad()
        (found := functional.cross_entropy(module(x[rows]), y[rows])).backward()
        return found

    for step in range(12):
        rows = plan.task.trainer.rows(0, step)
        optimiser.step(loss)
    expected = parameters_to_vector(module.parameters()).detach().numpy()
    assert abs(expected - plan.initial()).max() > 0.03
    np.testing.assert_allclose(host.states[0]["w"], expected, atol=1e-5)


def test_a_tasks_optimiser_and_the_key_agree_under_robust_and_an_attack(named):
    keys = SMALL | {"algorithm": "robust", "byzantine": 1, "rounds": 5, "learning-rate": 0.02}
    by_key = {"task": "own_tasks:plain", "optimizer": "adamw", "weight-decay": 0.01}
    by_task = named(network, data=points, optimizer=torch.optim.AdamW)
    first, second = (trained(keys | each)[1].states[0]["w"] for each in (by_key, by_task))
    np.testing.assert_allclose(first, second, atol=1e-4)


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize(
    "keys",
    [
        {"task": "own_tasks:augmented", "algorithm": "robust", "attack": "label-flip"},
        {"task": "own_tasks:augmented"},  # the attacker's optimiser never starts
        {"task": "own_tasks:next_token", "optimizer": "adam"},
    ],
    ids=str,
)
def test_hosts_and_a_resumption_change_no_bit(keys):
    keys = SMALL | keys | {"byzantine": 1, "batch-size": 8, "rounds": 4, "eval-every": 3}
    keys["checkpoint-every"] = 2
    whole = simulate(**keys).out / "models.safetensors"
    interrupted(at=3, **keys)
    for folder in simulate(resume="cut").out, run_on(2, **keys)[0].path:
        assert (folder / whole.name).read_bytes() == whole.read_bytes()


@pytest.mark.parametrize("name", ["streamed", "loaded", "in_dicts"])
def test_a_data_set_trains_as_its_arrays_do(name):
    keys = SMALL | {"rounds": 2, "byzantine": 1, "attack": "label-flip", "partition": "dirichlet"}
    (plan, host), (other, expected) = (
        trained(keys | {"task": f"own_tasks:{each}"}) for each in (name, "plain")
    )
    np.testing.assert_array_equal(advance(host, 0), advance(expected, 0))
    assert plan.identity["data"] == other.identity["data"] or name == "in_dicts"


def test_a_data_set_is_split_and_numbered_as_its_arrays_are(named):
    x, y = (normal(90, 4).abs() * 50).byte(), np.array(["b", "c", "a"] * 30)
    found = []
    for data in lambda: (x, y), lambda: Rows(x, y.tolist()):
        plan, host = trained(
            SMALL | named(network, data=data) | {"rounds": 2, "attack": "backdoor"}
        )
        success = plan.task.backdoor_success(plan.adversary.backdoors[0], host.states)
        found.append((plan.identity, plan.task.legend, advance(host, 0).tolist(), success))
    assert found[0] == found[1]


def test_a_data_set_is_read_a_batch_at_a_time_and_is_not_pickled(named):
    plan = planned(named(network, data=rows_of(points)), {"batch-size": 4})
    host, before = plan.host(plan.nodes), Rows.reads
    advance(host, 2)
    assert Rows.reads - before == 5 * 2 * 4
    pickled, rows = pickle.dumps(plan.loaded), np.arange(3)
    assert points()[0][0][0].numpy().tobytes() not in pickled
    np.testing.assert_array_equal(
        pickle.loads(pickled).train.batch(rows, 0).array, normal(260, 4)[:3]
    )


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(()), np.random.random, own_tasks.random.random]
)
def test_augmentation_is_new_in_each_round_and_repeats(named, draw):
    task = named(network, data=rows_of(points, lambda x, y: (x + draw(), y)))
    plan = planned(task, {"batch-size": 0})
    first, second, again = (plan.task.objective(0, t).gradient(plan.initial()) for t in (0, 1, 0))
    assert (first != second).any()
    assert (first == again).all()
    assert plan.warnings == []


def test_data_that_cannot_repeat_or_be_streamed_gets_a_warning(named):
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(*points()[0], strict=True)

    rng = np.random.default_rng(0)
    noisy = rows_of(points, lambda x, y: (x + rng.random(), y))
    for data, words in (noisy, "cannot be repeated"), (Endless, "read into memory once"):
        [warning] = planned(named(network, data=data)).warnings
        assert words in warning


@pytest.mark.filterwarnings("ignore:The loss rose")
def test_lora_withstands_an_attack_that_ruins_it_without_screening():
    keys = SMALL | {"task": "own_tasks:lora", "optimizer": "adamw", "learning-rate": 0.01}
    keys |= {"rounds": 20, "batch-size": 16, "byzantine": 1, "attack-scale": 10}
    screened, unscreened = (simulate(**keys | {"algorithm": name}) for name in ("robust", "dgd"))
    assert screened.summary["accuracy"]["min"] > 0.85
    assert unscreened.summary["accuracy"]["mean"] < 0.7

    assert screened.summary["bytes_sent"] == 20 * 4 * 4 * (3 * 2 * 520) * 4
    assert list(load_file(screened.out / "module.safetensors")) == ["shared/head.bias"]
    batch = own_tasks.padded(own_tasks.sentences()[1])
    module, inputs = own_tasks.Classifier(), list(batch.values())[:3]
    losses = [load_model(screened.out, module, n)(*inputs).loss.item() for n in screened.models]
    assert np.mean(losses) == pytest.approx(screened.summary["loss"], rel=1e-4)
    module.layer.base.bias[0] += 1
    with pytest.raises(ConfigError, match=r"layer\.base\.bias is not the one that the run trained"):
        load_model(screened.out, module)


def test_the_lora_example_has_valid_keys(monkeypatch):
    monkeypatch.chdir(ROOT)
    plan = plan_without_data(make_config(read_keys(Path("strategies/lora/lora.toml"))))
    assert plan.warnings == []
    assert Path(plan.config.task.removesuffix(":task")).exists()


def test_no_two_copies_of_a_base_are_ever_held(named):
    bases = []

    def model():
        assert not any(base() is not None for base in bases)
        bases.append(weakref.ref((module := own_tasks.Classifier()).layer.base.weight))
        vars(module)["cycle"] = module  # so that only the garbage collector can free it
        return module

    plan = planned(named(model, data=own_tasks.sentences, collate_fn=own_tasks.padded))
    host = replace(plan).host(plan.nodes)
    assert sum(base() is not None for base in bases) == 1
    assert sum(array.nbytes for array in host.snapshot().arrays().values()) < 10**5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_module_computes_in_its_own_type(named, dtype):
    def model():
        module = network().to(dtype)
        module[0].bias.requires_grad_(False)
        module[1].register_forward_hook(lambda _, inputs, output: seen.add(output.dtype))
        return module

    seen, (x, y) = set(), points()[1]
    # Steps so small would be lost in bfloat16, whose numbers near 0.3 lie 0.002 apart.
    task = named(model, data=points, optimizer=lambda m: torch.optim.Adam(m.parameters(), 1e-4))
    start = make_plan(make_config(ALONE, task)).initial()
    run = simulate(**ALONE, **task, rounds=3)
    assert seen == {dtype}
    assert np.median(abs(run.models[0] - start)) == pytest.approx(3e-4, rel=0.2)
    loss = functional.cross_entropy(load_model(run.out, model())(x.to(dtype)).float(), y)
    assert loss.item() == pytest.approx(run.summary["loss"], rel=1e-5)


class KeptInEval(nn.Sequential):
    def train(self, mode=True):
        return super().train(False)


@pytest.mark.parametrize(
    "freeze",
    [
        lambda norm: norm.eval().requires_grad_(False),
        lambda norm: norm.eval(),
        lambda norm: norm.requires_grad_(False),
        lambda norm: nn.Sequential(norm, nn.Dropout(0.9)).eval().requires_grad_(False),
        KeptInEval,
    ],
)
def test_a_frozen_batch_norm_keeps_its_statistics_in_training_too(named, freeze):
    def model():
        norm = nn.BatchNorm1d(4)
        norm.running_mean += 3
        return nn.Sequential(freeze(norm), nn.Linear(4, 3))

    keys = ALONE | named(model, data=points) | {"rounds": 1, "batch-size": 0, "weight-decay": 0.0}
    run, (x, y) = simulate(**keys), points()[0]
    module = model().eval()
    trains = [parameter for parameter in module.parameters() if parameter.requires_grad]
    vector_to_parameters(torch.tensor(start := make_plan(make_config(keys)).initial()), trains)
    gradient = torch.autograd.grad(functional.cross_entropy(module(x), y), trains)
    expected = start - 0.05 * parameters_to_vector(gradient).numpy()
    np.testing.assert_allclose(run.models[0], expected, atol=1e-6)
    saved = load_model(run.out, model()).state_dict()
    assert [v.tolist() for k, v in saved.items() if k.endswith("mean")] == [[3] * 4]


def test_a_whole_module_in_evaluation_mode_trains_as_any_other(named):
    keys = ALONE | {"rounds": 2}
    found = trained(keys | named(lambda: normalised().eval(), data=points))[1]
    expected = trained(keys | {"task": "own_tasks:batch_norm"})[1]
    np.testing.assert_array_equal(advance(found, 0), advance(expected, 0))


@pytest.mark.parametrize("tracks", [True, False])
def test_a_node_with_one_sample_trains(named, tracks):
    def model():
        return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, track_running_stats=tracks))

    keys = SMALL | named(model, data=points) | {"algorithm": "local", "nodes": 8, "rounds": 3}
    plan, host = trained(keys | {"partition": "dirichlet", "dirichlet-alpha": 0.001})
    lone = next(node for node, rows in enumerate(plan.task.shards) if len(rows) == 1)
    own = plan.task.objective(lone, 0)
    assert own.loss(host.states[lone]["w"]) < own.loss(plan.initial())
    assert np.isfinite(plan.task.evaluate(host.states, 3).losses).all()
    with pytest.raises(ConfigError, match="cannot learn from batch-size=1"):
        planned(keys, {"batch-size": 1})


def write_shares():
    """Write a file for each node, with inputs of another mean in each."""
    (x, y), (x_test, y_test) = points()
    Path("shares").mkdir()
    np.savez("shares/test.npz", x=x_test, y=y_test)
    for node in range(5):
        np.savez(f"shares/{node}.npz", x=x[node::5] + node, y=y[node::5])
        np.savez(f"{node}.npz", x=x[node::5] + node, y=y[node::5], x_test=x_test, y_test=y_test)
    return [x[node::5] + node for node in range(5)]


def test_statistics_are_those_of_a_nodes_own_batches_in_a_simulation_and_on_a_device():
    keys = SMALL | {"task": "own_tasks:normalised", "rounds": 1, "batch-size": 0}
    shares, plan = write_shares(), plan_without_data(make_config(keys, {"classes": 3}))
    run = simulate(**keys, dataset="shares")
    for node, x in enumerate(shares):
        device = DeviceSettings(data=f"{node}.npz").own_plan(plan, node)
        (plain := from_start(device, normalised()))(x)
        torch.testing.assert_close(
            dict(load_model(run.out, normalised(), node).named_buffers()),
            dict(plain.named_buffers()),
        )
        advance(host := device.host([node]), 1)
        device.task.save(Path(), {node: host.states[node]["w"]}, host.states)
        saved = read_parts(Path()).untrained
        np.testing.assert_allclose(saved["1.running_mean"], plain[1].running_mean, atol=1e-6)


def test_a_server_takes_the_median_of_its_clients_statistics():
    keys, shares = SMALL | {"task": "own_tasks:normalised", "topology": "server"}, write_shares()
    module = load_model(simulate(**keys, dataset="shares", rounds=1).out, normalised())
    means = torch.stack([module[0](x).mean(0) for x in shares])
    torch.testing.assert_close(module[1].running_mean, means.median(0).values)


@pytest.mark.parametrize(
    ("fields", "keys", "words"),
    [
        ({}, {"optimizer": "task"}, "the task has none"),
        ({"optimizer": torch.optim.Adam}, {"optimizer": "adam"}, "Set optimizer=task"),
        ({"optimizer": torch.optim.Adam}, {"weight-decay": 0.1}, "optimiser has its own"),
        ({"optimizer": lambda given: torch.optim.Adam(given)}, {}, "is given the module, failed"),
        ({"optimizer": "adam"}, {}, "Give a class or a function"),
        ({"data": None, "collate_fn": own_tasks.padded}, {}, "needs the task's own data"),
        ({"data": rows_of(points, lambda x, y: (x / 0, y))}, {}, "NaN or infinity"),
        ({"data": rows_of(points, lambda x, y: x)}, {}, "no loss, and its data has no labels"),
        ({"data": lambda: Rows([], [])}, {}, "has no samples"),
        ({"metrics": [len]}, {}, "a dict of functions"),
        ({"metrics": {"recall": len}}, {"metric": "recal"}, "Did you mean recall"),
        ({}, {"problem": "multi-label"}, "3 outputs for a sample"),
    ],
)
def test_what_cannot_be_honoured_is_refused(named, fields, keys, words):
    with pytest.raises(ConfigError, match=words):
        planned(named(network, **{"data": points} | fields), keys)
