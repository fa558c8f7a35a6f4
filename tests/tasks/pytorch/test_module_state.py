"""What a module keeps beside its trained parameters belongs to each node, and its base to all."""

import random
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import unlike_modules
from hosts import advance, trained
from own_tasks import ALONE, SMALL, network, normal, normalised, points, rows_of, stop_at
from placements import run_on
from planned_tasks import (
    named_fixture,  # noqa: F401
    planned,
)
from safetensors.numpy import load_file
from safetensors.torch import save_model
from torch import nn
from torch.nn import functional
from unlike_modules import Centred, TwoHeads, around

from bridge_flower import ConfigError, load_model, simulate
from bridge_flower.devices.direct.adoption import adopt
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import plan_without_data
from bridge_flower.runtime.results import writing
from bridge_flower.runtime.results.checkpoint import find_checkpoint, write_checkpoint
from bridge_flower.runtime.results.folder import RunFolder

BUFFERS = SMALL | {"task": "unlike_modules:unsaved_buffers", "batch-size": 8, "rounds": 3}
STOPPED = SMALL | {"rounds": 4, "eval-every": 1, "checkpoint-every": 2}


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr(writing, "draw_curves", lambda *_: None)


def loaded(run, node=None):
    return load_model(run.out, around(lambda: Centred(persistent=False)).model(), node)


def as_an_earlier_release_wrote(folder):
    stored = find_checkpoint(Path(folder))
    for state in stored.snapshot.states.values():
        for name in [name for name in state if name.startswith("module.")]:
            del state[name]
    write_checkpoint(Path(folder), stored.snapshot, stored.identity)


@pytest.mark.parametrize(
    "keys",
    [
        {"attack": "adaptive"},
        {"attack": "ascent", "algorithm": "robust"},
        {"attack": "backdoor", "attack-scale": 3},
        {"attack": "gaussian", "algorithm": "mozi"},
    ],
    ids=str,
)
def test_only_a_nodes_own_steps_advance_its_buffers(keys):
    run = simulate(**BUFFERS | keys | {"byzantine": [4], "eval-every": 1})
    layers = [loaded(run, node)[2] for node in range(4)]
    assert [layer.count for layer in layers] == [1 + 3 * 8] * 4
    assert len({tuple(layer.total.tolist()) for layer in layers}) == 4


def test_a_gradient_that_is_taken_early_advances_them_once():
    plan, expected = trained(BUFFERS)
    host = plan.host(plan.nodes)
    for _ in range(3):
        host.work_ahead()
        host.step({})
    np.testing.assert_equal(host.snapshot().arrays(), expected.snapshot().arrays())


def test_no_buffer_is_sent():
    plan, host = trained(BUFFERS)
    assert {packet.size for packet in host.send().values()} == {len(plan.initial())}


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize(
    ("name", "topology"), [("attributes", "complete"), ("buffers", "server"), ("lazy", "server")]
)
def test_hosts_change_no_bit_of_the_buffers(name, topology):
    keys = BUFFERS | {"task": f"unlike_modules:{name}", "byzantine": 1, "attack": "gaussian"}
    keys["topology"] = topology
    apart, together = run_on(2, **keys)[0].path, simulate(**keys).out
    for file in ("models.safetensors", "module.safetensors"):
        np.testing.assert_equal(load_file(apart / file), load_file(together / file))


def test_a_server_takes_the_median_of_its_clients_buffers():
    keys = BUFFERS | {"topology": "server", "rounds": 1, "batch-size": 0}
    plan, (x, _) = planned(keys), points()[0]
    nn.utils.vector_to_parameters(torch.tensor(plan.initial()), (first := network()).parameters())
    totals = torch.stack([first[:2](x[rows]).sum(0) for rows in plan.task.shards])
    torch.testing.assert_close(loaded(simulate(**keys))[2].total, totals.median(0).values)
    with pytest.raises(ConfigError, match="they share one host"):
        planned(keys, {"hosts": 2})


def test_a_checkpoint_without_buffers_resumes_with_measured_statistics():
    keys = STOPPED | {"task": "own_tasks:batch_norm", "byzantine": 1, "attack": "gaussian"}
    stop_at(3, keys)
    as_an_earlier_release_wrote("cut")
    run, plan = simulate(resume="cut"), planned(keys)
    np.testing.assert_equal(run.models, simulate(**keys).models)
    node = min(run.models)
    module, x = load_model(run.out, normalised(), node), points()[0][0][plan.task.shards[node]]
    torch.testing.assert_close(module[1].running_var, module[0](x).var(0))


def test_a_node_that_starts_from_its_neighbours_models_drops_its_own_buffers():
    plan = planned({"task": "own_tasks:batch_norm"})
    host, w = plan.host([0]), plan.initial()
    host.states[0] = host.states[0] | {"w": w * np.nan}
    host.step({})
    assert adopt(host, dict.fromkeys([1, 2, 3], w), 1)
    host.step({})
    assert np.isfinite(plan.task.evaluate(host.states, 1).losses).all()


@pytest.mark.parametrize("name", ["spectral_norm", "batch_norm", "teacher"])
def test_init_model_brings_its_buffers(name):
    keys = ALONE | {"task": f"unlike_modules:{name}", "rounds": 5, "eval-samples": 0}
    first = simulate(**keys)
    save_model(load_model(first.out, unlike_modules.TASKS[name].model()), "m.safetensors")
    for source in (first.out, "m.safetensors"):
        row = RunFolder(simulate(**keys | {"rounds": 1}, init_model=source).out).rows()[0]
        assert row.loss == pytest.approx(first.summary["loss"], rel=1e-5)


def test_a_saved_model_holds_no_samples_that_a_layer_has_noted(named):
    class Noting(nn.Linear):
        def forward(self, x):
            self.seen = x
            return super().forward(x)

    run = simulate(**ALONE, **named(lambda: Noting(4, 3), data=points), rounds=1, batch_size=0)
    assert (run.out / "module.safetensors").stat().st_size < 200 * 4


def test_a_run_leaves_a_module_that_the_user_holds_as_it_was(named):
    held = around(Centred).model()
    before = {name: tensor.clone() for name, tensor in held.state_dict().items()}
    trained(SMALL | named(lambda: held, data=points) | {"rounds": 2})
    torch.testing.assert_close(held.state_dict(), before)
    assert held.training


# A base that is drawn at import

DRAWN = """
import numpy as np, torch
from torch import nn
from own_tasks import points
from bridge_flower import TorchTask

BASE = nn.Linear(4, {width}).requires_grad_(False)
BASE.weight.copy_(torch.tensor({draw}(size=({width}, 4))))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(10, 3)
        {keep}
    def forward(self, x):
        return self.head({base}(x)[:, :10])

task = TorchTask(Net, data=points)
"""
HOLDERS = {
    "layer": ("self.base = BASE", "self.base"),
    "copy": ("import copy; self.base = copy.deepcopy(BASE)", "self.base"),
    "global": ("", "BASE"),
}


def write_task(holder="layer", width=60_000, draw="np.random.normal"):
    keep, base = HOLDERS[holder]
    Path("drawn.py").write_text(DRAWN.format(width=width, draw=draw, keep=keep, base=base))
    return STOPPED | {"task": "drawn.py:task"}


def in_a_new_process():
    for name in [name for name in sys.modules if name.startswith("drawn_")]:
        del sys.modules[name]
    torch.seed()
    np.random.seed()


@pytest.mark.parametrize(("holder", "width"), [*((h, 60_000) for h in HOLDERS), ("layer", 10)])
def test_a_base_that_is_drawn_at_import_resumes_and_loads(holder, width):
    whole = simulate(**(keys := write_task(holder, width)))
    stop_at(3, keys)
    digest = planned(keys).task.base_digest
    in_a_new_process()
    np.testing.assert_equal(simulate(resume="cut").models, whole.models)
    assert planned(keys).task.base_digest == digest != ""

    exec(Path("drawn.py").read_text(), own := {})  # the user's own import draws another
    x, y = points()[1]
    losses = [functional.cross_entropy(load_model("cut", own["Net"](), n)(x), y) for n in range(5)]
    assert np.mean([loss.item() for loss in losses]) == pytest.approx(whole.summary["loss"], 1e-5)


@pytest.mark.parametrize("holder", ["layer", "global"])
def test_a_resumption_with_another_base_is_refused(holder):
    stop_at(3, keys := write_task(holder, 10, "np.random.default_rng().normal"))
    digest, stored = planned(keys).task.base_digest, Path("cut/checkpoint.safetensors").read_bytes()
    in_a_new_process()
    assert planned(keys).task.base_digest != digest
    with pytest.raises(ConfigError, match="not those that this run trained with"):
        simulate(resume="cut")
    assert Path("cut/checkpoint.safetensors").read_bytes() == stored


def test_a_finished_run_with_another_base_is_neither_extended_nor_started_from():
    run = simulate(**write_task(draw="np.random.default_rng(1).normal"), out="done")
    keys, summary = (
        write_task(draw="np.random.default_rng(22).normal"),
        RunFolder(run.out).summary(),
    )
    with pytest.raises(ConfigError, match=r"other values for base\.weight"):
        simulate(resume="done", rounds=6)
    assert RunFolder(run.out).summary() == summary
    with pytest.raises(ConfigError, match=r"init-model: .* other values for base\.weight"):
        simulate(**keys, init_model="done")


def test_an_earlier_releases_checkpoint_of_a_base_drawn_at_import_is_refused():
    stop_at(3, write_task(width=10))
    as_an_earlier_release_wrote("cut")
    with pytest.raises(ConfigError, match="did not seed that"):
        simulate(resume="cut")


def test_the_digest_allows_for_rounding_and_is_empty_without_a_base(named):
    def digest(table):
        def model():
            (module := network()).register_buffer("table", table.clone())
            return module

        return planned(named(model, data=points)).task.base_digest

    changed = (table := normal(300, 300)).clone()
    changed[7, 7] += 1
    assert digest(table) == digest(table.nextafter(normal(300, 300, seed=1)))
    assert len({digest(each) for each in (table, changed, table.T, -table, 2 * table)}) == 5
    assert (
        planned({"task": "own_tasks:batch_norm"}).task.base_digest
        == planned({}).task.base_digest
        == ""
    )


def test_a_file_that_seeds_numpy_itself_keeps_its_data():
    data = "lambda: (np.random.normal(size=(50, 4)), np.arange(50) % 3)"
    head = "import numpy as np, own_tasks, bridge_flower\nnp.random.seed(5)\n"
    Path("seeds.py").write_text(
        f"{head}task = bridge_flower.TorchTask(own_tasks.network, None, {data})"
    )
    found = planned({"task": "seeds.py:task"}).task.data.train.inputs
    assert np.isin(found, np.random.RandomState(5).normal(size=200).astype(np.float32)).all()


# What a device draws


def noisy_task(place, draw):
    class Noisy(torch.optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].data += draw()

    def model():
        (module := network())[0].register_forward_hook(lambda _, x, output: output + draw())
        return module

    return {
        "layer": {"model": model},
        "loss": {"loss": lambda z, y: draw() * functional.cross_entropy(z, y)},
        "data": {"data": rows_of(points, lambda x, y: (x + draw(), y))},
        "optimizer": {"optimizer": partial(Noisy, lr=0.1)},
    }[place]


@pytest.mark.parametrize("place", ["layer", "loss", "data", "optimizer"])
@pytest.mark.parametrize("draw", [lambda: torch.rand(()), np.random.random, random.random])
def test_a_neighbour_cannot_draw_a_devices_noise_again(named, place, draw):
    keys = named(**{"model": network, "data": points} | noisy_task(place, draw))
    keys |= {"optimizer": "task"} if place == "optimizer" else {}
    device = DeviceSettings().own_plan(plan_without_data(make_config(SMALL, keys)), 0)
    simulated = planned(keys)

    def stepped(plan):
        return advance(plan.host([0]), 1)

    np.testing.assert_array_equal(device.initial(), simulated.initial())
    np.testing.assert_array_equal(stepped(simulated), stepped(simulated))
    assert len({stepped(plan).tobytes() for plan in (device, device, simulated)}) == 3


# What cannot be honoured


class Forgetful(unlike_modules.Lookahead):
    steps = 0

    def count(self):
        self.steps += 1
        return self.steps


def with_a_moving_base():
    module = around(unlike_modules.with_large_base).model()
    module.register_forward_hook(lambda m, *_: [m[2][0].bias.add_(m.training), None][1])
    return module


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model": TwoHeads}, r"aux\.weight would not be trained"),
        ({"model": TwoHeads, "loss": nn.CrossEntropyLoss()}, r"aux\.weight would not be trained"),
        ({"optimizer": partial(Forgetful, lr=0.1)}, "made again from its state_dict"),
        ({"optimizer": torch.optim.SparseAdam}, "does not support dense gradients"),
        ({"model": with_a_moving_base}, "part of a frozen base that all nodes share"),
    ],
)
def test_what_would_train_wrongly_is_refused_before_the_run(named, fields, words):
    with pytest.raises(ConfigError, match=words):
        planned(named(**{"model": network, "data": points} | fields))


def test_a_generator_that_the_nodes_would_share_gets_a_warning(named):
    rng = np.random.default_rng(0)
    [warning] = planned(named(network, lambda z, y: rng.random() * z.sum(), points)).warnings
    assert "cannot be repeated" in warning


def test_a_metric_that_the_samples_cannot_give_is_undefined_and_not_the_least(named):
    task = named(network, data=points, metrics={"auc": lambda *_: np.nan})
    plan = planned(task, {"metric": "auc"})
    ws = [plan.initial(), np.nan * plan.initial()]
    undefined, diverged = plan.task.trainer.evaluate(ws).accuracies
    assert plan.format_accuracy(undefined) == "auc undefined"
    assert diverged < -1e5


def test_a_loss_for_the_output_in_training_leaves_evaluation_to_the_usual_one(named):
    def loss(output, y):
        return (output[0] - y).square().mean() + (output[1] - y).square().mean()

    def data():
        return [(x, 2 * x[:, :3]) for x, _ in points()]

    run = simulate(**ALONE, **named(TwoHeads, loss, data), rounds=2)
    x, y = data()[1]
    expected = functional.mse_loss(load_model(run.out, TwoHeads())(x), y).item()
    assert run.summary["loss"] == pytest.approx(expected, rel=1e-5)


def test_adam_takes_a_sparse_gradient_as_a_dense_one(named):
    def model(sparse):
        task = named(lambda: unlike_modules.Binned(sparse=sparse), None, points, None, own_adam)
        return advance(trained(ALONE | task | {"rounds": 3})[1], 0)

    own_adam = partial(torch.optim.Adam, lr=0.1)
    np.testing.assert_allclose(model(True), model(False), atol=1e-6)
