"""A host takes many nodes' gradients in one pass through a user's module, and no bit changes."""

import random
from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
import torch
from hosts import trained
from own_tasks import jitter, normal, rows_of
from torch import nn
from torch.nn import functional

from bridge_flower import TorchTask, load_model, simulate
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.tasks.pytorch.batched import batching
from bridge_flower.tasks.pytorch.batched.batching import (
    Batcher,
    Job,
    add_together,
    predict_together,
)
from bridge_flower.tasks.pytorch.data.stream import batch_of
from bridge_flower.tasks.pytorch.module.model import Effects

KEYS = {
    "algorithm": "bridge-t",
    "nodes": 6,
    "topology": "complete",
    "b": 1,
    "byzantine": 0,
    "batch-size": 16,
    "rounds": 3,
}


def points():
    x = normal(260, 4)
    y = x[:, :3].argmax(1)
    return (x[:200], y[:200]), (x[200:], y[200:])


def around(*layers, **keys):
    """Return a task whose module has these layers between two linear ones."""
    keys = {"data": points} | keys
    return TorchTask(
        lambda: nn.Sequential(nn.Linear(4, 24), *deepcopy(layers), nn.Linear(24, 3)), **keys
    )


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gain = nn.Linear(24, 24, bias=False), nn.Parameter(torch.ones(()))

    def forward(self, x):
        y = self.gain * self.inner(x.view(x.size(0), -1))
        y += x
        return y


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(24, 24)

    def forward(self, x):
        return self.cell(x, self.cell(x))


class Bounded(nn.Module):
    """It reaches its weight through a list, for a penalty that is zero at first."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(24, 24)
        self.bounded = [self.inner.weight]

    def forward(self, x):
        return self.inner(x) + (self.bounded[0].abs() - 5).relu().sum()


class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 24))
        self[2].weight = self[0].weight


LATER, RNG = {}, np.random.default_rng(0)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + (self.calls > 1000))


class LateHook(nn.Module):
    """It clips a gradient that has grown large, by a norm that a batched pass would share."""

    def forward(self, x):
        if LATER:
            x.register_hook(lambda gradient: gradient / gradient.norm().clamp(min=1))
        return x


class OwnGenerator(nn.Module):
    def forward(self, x):
        return -x if RNG.random() < 1e-12 else x


class Reversal(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: 1 * x)
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, slope: -slope)


class Reversed(nn.Module):
    def forward(self, x):
        return Reversal.apply(x)


def ignore(*_):
    pass


def hooked_by(register):
    register(module := relu.model())
    return module


def clamp_a_slice(x):
    x[:, :4].clamp_(-50, 50)
    return x


def change_under_a_view(x):
    view = x[:, :]
    x += (x - 50).relu()
    return view


def clipped_by_a_hook():
    module = relu.model()
    module[0].weight.register_hook(lambda gradient: gradient.clamp(-50, 50))
    return module


def with_a_large_buffer():
    module = relu.model()
    module.register_buffer("table", torch.zeros(batching.MOST_PARAMETERS))
    return module


relu = around(nn.ReLU(inplace=True))
dropout = around(nn.Dropout(0.3), nn.GELU(), nn.Dropout(0.5))
norms = around(nn.BatchNorm1d(24), nn.Tanh(), nn.LayerNorm(24))
noise = around(Apply(lambda x: x + torch.randn(x.shape)))
residual = around(Residual())
recurrent = around(Recurrent())
convolution = around(nn.Unflatten(1, (2, 12)), nn.Conv1d(2, 4, 1), nn.MaxPool1d(2), nn.Flatten())
frozen = around(nn.Linear(24, 24).requires_grad_(False), nn.ReLU())
weighted = around(loss=nn.CrossEntropyLoss(torch.tensor([1.0, 0.3, 2.0]), label_smoothing=0.1))
augmented = around(nn.ReLU(), data=rows_of(points, jitter))
tied = around(Tied())
reused = around(*[nn.Sequential(nn.Linear(24, 24), nn.BatchNorm1d(24))] * 2)
sliced = around(Apply(lambda x: torch.cat([x[:, 12:], x[:, :12]], 1)))
one_output = around(nn.Linear(24, 40), nn.Linear(40, 1), nn.Linear(1, 24))
reference = around(Bounded())
slice_clamp = around(Apply(clamp_a_slice))
stale_view = around(Apply(change_under_a_view))
hooked = TorchTask(clipped_by_a_hook, data=points)
large_buffer = TorchTask(with_a_large_buffer, data=points)
branching = around(Apply(lambda x: x if x.sum() > 0 else -x))
python_draws = around(Apply(lambda x: x * random.choice([1, 2])))
numpy_draws = around(Apply(lambda x: x * np.random.choice([1.0, 2.0]).item()))


counting = around(Counting())
late_hook = around(LateHook())
own_generator = around(OwnGenerator())
custom_function = around(Reversed())
forward_hook = TorchTask(
    lambda: hooked_by(lambda m: m[0].register_forward_hook(ignore)), data=points
)
accumulate_hook = TorchTask(
    lambda: hooked_by(lambda m: m[0].bias.register_post_accumulate_grad_hook(ignore)), data=points
)
spectral = around(nn.utils.parametrizations.spectral_norm(nn.Linear(24, 24)))
global_loss = around(loss=lambda z, y: LATER.get("scale", 1) * functional.cross_entropy(z, y))
own_loss = around(Residual(), loss=lambda z, y: functional.cross_entropy(z, y) + z.square().mean())


def jobs_of(name, sizes=(16,) * 5):
    task = make_plan(make_config(KEYS, {"task": f"test_batching:{name}"})).task
    rng, w = np.random.default_rng(0), task.initial()
    jobs = [
        Job(
            w + rng.standard_normal(len(w), np.float32) / 10,
            task.data.train,
            rng.permutation(200)[:size],
            np.zeros_like(w),
            (node, 7),
        )
        for node, size in enumerate(sizes)
    ]
    return task.model, jobs


def assert_plain(model, jobs, tolerance=0):
    for job in jobs:
        alone = np.zeros_like(job.w)
        model.add_gradient(*job._replace(total=alone))
        assert alone.any()
        np.testing.assert_allclose(job.total, alone, rtol=0, atol=tolerance)


@pytest.fixture
def passes(monkeypatch):
    """Makes batching seem the faster, and counts its passes by their number of nodes."""
    counts = Counter()

    def counted(model, jobs):
        add_together(model, jobs)
        counts[len(jobs)] += 1

    def timed(add, *arguments):
        add(*arguments)
        return 0 if add is counted else 1e-9

    monkeypatch.setattr(batching, "add_together", counted)
    monkeypatch.setattr(batching, "_timed", timed)
    return counts


@pytest.mark.parametrize(
    "name",
    [
        "relu",
        "dropout",
        "norms",
        "noise",
        "residual",
        "recurrent",
        "convolution",
        "frozen",
        "weighted",
        "tied",
        "reused",
        "sliced",
        "one_output",
    ],
)
def test_one_pass_gives_each_node_its_own_gradient(name):
    model, jobs = jobs_of(name)
    add_together(model, jobs)
    assert_plain(model, jobs, tolerance=1e-6)


def test_the_gradients_are_those_of_a_plain_torch_loop():
    model, jobs = jobs_of("norms")
    add_together(model, jobs)
    module, (x, y) = norms.module((4,), 3), points()[0]
    for job in jobs:
        nn.utils.vector_to_parameters(torch.tensor(job.w), module.parameters())
        loss = functional.cross_entropy(module.train()(x[job.rows]), y[job.rows])
        expected = nn.utils.parameters_to_vector(torch.autograd.grad(loss, [*module.parameters()]))
        np.testing.assert_allclose(job.total, expected, atol=1e-6)


@pytest.mark.parametrize("name", ["dropout", "norms"])
def test_unequal_batches_are_grouped_by_their_size(name, passes):
    model, jobs = jobs_of(name, sizes=(16, 1, 5, 16, 1, 16, 9))
    Batcher(model).add_gradients(jobs)
    assert set(passes) == {2, 3}
    assert_plain(model, jobs)


@pytest.mark.parametrize(
    "name",
    [
        "branching",
        "counting",
        "late_hook",
        "own_generator",
        "custom_function",
        "forward_hook",
        "accumulate_hook",
        "spectral",
        "global_loss",
        "python_draws",
        "numpy_draws",
        "reference",
        "slice_clamp",
        "stale_view",
        "hooked",
        "large_buffer",
        "augmented",
    ],
)
def test_a_module_that_cannot_be_batched_gets_plain_gradients(name, passes):
    model, jobs = jobs_of(name)
    (batcher := Batcher(model)).add_gradients(jobs)
    assert not passes
    assert not batcher.applies
    assert_plain(model, jobs)


@pytest.mark.parametrize(
    "name", ["relu", "dropout", "norms", "residual", "recurrent", "weighted", "tied", "own_loss"]
)
def test_known_layers_and_plain_code_between_them_are_batched(name):
    assert Batcher(jobs_of(name)[0]).applies


class Functions(nn.Module):
    def forward(self, x):
        x = functional.hardtanh(functional.mish(x)) + functional.selu(x).clamp(-1, 1)
        return functional.pad(functional.glu(functional.layer_norm(x, (24,))), (6, 6))


def shaped(shape, *layers):
    return around(nn.Unflatten(1, shape), *layers, nn.Flatten(), nn.AdaptiveMaxPool1d(24))


activations = around(
    *(nn.Hardtanh(), nn.Hardswish(), nn.CELU(), nn.Softsign(), nn.RReLU(), nn.RMSNorm(24)),
    *(nn.Hardshrink(0.1), nn.Softshrink(0.1), nn.Tanhshrink(), nn.Threshold(-1, 0), nn.Softmin(1)),
    *(nn.AlphaDropout(0.2), nn.LogSigmoid(), nn.Hardsigmoid(), nn.RNNCell(24, 48), nn.GLU()),
)
planes = shaped(
    (4, 2, 3),
    *(nn.PixelShuffle(2), nn.ReflectionPad2d(1), nn.ReplicationPad2d(1), nn.ZeroPad2d(1)),
    *(nn.ConvTranspose2d(1, 2, 1), nn.Upsample(scale_factor=2), nn.LocalResponseNorm(2)),
    *(nn.Softmax2d(), nn.PixelUnshuffle(2), nn.AdaptiveMaxPool2d(3)),
)
volumes = shaped(
    (1, 2, 3, 4), nn.Conv3d(1, 4, 1), nn.BatchNorm3d(4), nn.Dropout3d(0.2), nn.MaxPool3d((1, 1, 2))
)
functions = around(Functions())


@pytest.mark.parametrize("name", ["activations", "planes", "volumes", "functions"])
def test_torchs_stateless_layers_are_batched_and_keep_their_gradients(name):
    model, jobs = jobs_of(name)
    assert Batcher(model).applies
    add_together(model, jobs)
    assert_plain(model, jobs, tolerance=1e-6)


def test_each_node_keeps_its_own_statistics_in_one_pass(passes, monkeypatch):
    keys = KEYS | {"task": "test_batching:reused", "algorithm": "robust", "partition": "dirichlet"}
    batched = trained(keys)[1].snapshot().arrays()
    assert max(passes) >= 2
    monkeypatch.setattr(batching, "MOST_PARAMETERS", 0)
    np.testing.assert_equal(trained(keys)[1].snapshot().arrays(), batched)


def test_a_pass_that_rounds_differently_is_not_used(passes, monkeypatch):
    counted = batching.add_together

    def rounded(model, jobs):
        counted(model, jobs)
        jobs[-1].total[-1] = np.nextafter(jobs[-1].total[-1], np.float32(9))

    monkeypatch.setattr(batching, "add_together", rounded)
    monkeypatch.setattr(batching, "_timed", lambda add, *a: add(*a) or (add is not rounded) * 1e-9)
    model, jobs = jobs_of("relu")
    Batcher(model).add_gradients(jobs)
    assert passes == {5: 1}
    assert_plain(model, jobs)


@pytest.mark.parametrize(
    "keys",
    [
        {"algorithm": "bridge-t", "byzantine": 1, "attack": "label-flip"},
        {"algorithm": "dgd", "optimizer": "adam", "local-steps": 2},
        {"algorithm": "robust", "byzantine": 1, "attack": "alie"},
        {"algorithm": "bridge-m", "topology": "server"},
    ],
    ids=lambda keys: keys["algorithm"],
)
def test_a_run_is_the_same_as_where_each_node_is_alone(keys, passes, monkeypatch):
    keys = KEYS | {"task": "test_batching:dropout"} | keys
    batched = simulate(**keys).models
    assert max(passes) >= 5
    monkeypatch.setattr(batching, "MOST_PARAMETERS", 0)
    passes.clear()
    np.testing.assert_equal(simulate(**keys).models, batched)
    assert not passes


def models_of(name):
    """Each node has parameters of its own, and the buffers that a step has left it."""
    model, jobs = jobs_of(name)
    for job in (jobs := [job._replace(effects=Effects()) for job in jobs]):
        model.add_gradient(*job)
    return model, [(job.w, job.effects.changes) for job in jobs]


@pytest.mark.parametrize("name", ["relu", "norms", "noise", "residual", "tied", "own_loss"])
def test_one_pass_gives_each_model_its_own_prediction(name):
    model, models = models_of(name)
    batch = batch_of(model.data.test, np.arange(60), 0)
    for found, (w, changes) in zip(predict_together(model, models, batch), models, strict=True):
        torch.testing.assert_close(found, model.predict(w, changes, batch))


class Shifting(nn.Module):
    def forward(self, x):
        x += 1
        return x


shifting = TorchTask(lambda: nn.Sequential(Shifting(), nn.Linear(4, 3)), data=points)
clipping = TorchTask(lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 3)), data=points)


@pytest.mark.parametrize(
    "name", ["relu", "norms", "noise", "counting", "branching", "shifting", "clipping"]
)
def test_a_models_prediction_has_the_same_bits_in_any_group(name, monkeypatch):
    monkeypatch.setattr(batching, "MOST_NODES", 3)
    monkeypatch.setattr("bridge_flower.tasks.pytorch.batched.stacked._ROWS_OF_A_CALL", 30)
    monkeypatch.setattr("bridge_flower.common.threads._WORTH_A_THREAD", 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    model, models = models_of(name)
    batch = batch_of(model.data.test, np.arange(60), 0)
    alone = [model.predict(*each, batch) for each in models]
    torch.testing.assert_close([*Batcher(model).predictions(models, batch)], alone, rtol=0, atol=0)


def test_the_scores_of_many_nodes_are_those_of_a_plain_torch_loop():
    run, (x, y) = simulate(**KEYS, task="test_batching:norms", partition="dirichlet"), points()[1]
    outputs = [load_model(run.out, norms.module((4,), 3), node)(x) for node in run.models]
    losses = [functional.cross_entropy(output, y).item() for output in outputs]
    accuracies = [(output.argmax(1) == y).double().mean().item() for output in outputs]
    assert run.summary["loss"] == pytest.approx(np.mean(losses))
    assert run.summary["accuracy"] == pytest.approx(
        {"mean": np.mean(accuracies), "min": min(accuracies)}
    )


wide = around(nn.Linear(24, 500), nn.ReLU(), nn.Linear(500, 24))


def test_a_wide_layer_bounds_the_samples_and_the_models_of_a_pass(monkeypatch):
    passes = []

    def noted(model, models, batch):
        passes.append((len(models), batch.count))
        return predict_together(model, models, batch)

    monkeypatch.setattr(batching, "predict_together", noted)
    monkeypatch.setattr(batching, "_NUMBERS_AT_ONCE", 500 * 20 * 3)
    monkeypatch.setattr("bridge_flower.tasks.pytorch.trainer._NUMBERS_AT_ONCE", (4 + 500) * 20)
    plan, host = trained(KEYS | {"task": "test_batching:wide"})
    plan.task.evaluate(host.states, 3)
    assert set(passes) == {(3, 20)}
