"""DP-SGD's gradient, against Opacus and against its definition."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from own_tasks import points
from planned_tasks import named_fixture, planned  # noqa: F401
from scipy import stats
from torch import nn
from torch.nn import functional

from bridge_flower import ConfigError, simulate
from bridge_flower.data.samples import Samples
from bridge_flower.privacy.accounting import Budget
from bridge_flower.privacy.mechanism import from_entropy, gaussian, poisson_sample
from bridge_flower.tasks.private import clipped_sum, counted

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")
PRIVATE = {"epsilon": 3, "rounds": 10}


def gradient(plan, w, step=0):
    objective = plan.task.objective(0, 0)
    objective.start_from(counted(step))
    return objective.gradient(w)


def hinge(scores, y):
    return (1 - (2 * functional.one_hot(y, 10) - 1) * scores).relu().square().sum(1).mean()


def cnn():
    first, second = ([nn.Conv2d(*n, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()] for n in CHANNELS)
    last = nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *first, *second, *last)


def mlp():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def normed(norm=None):
    return nn.Sequential(nn.Linear(4, 8), norm or nn.GroupNorm(2, 8), nn.Tanh(), nn.Linear(8, 3))


CHANNELS = (1, 8), (8, 16)
TWINS = {
    "linear": (partial(nn.Linear, 64, 10), hinge),
    "softmax": (partial(nn.Linear, 64, 10), functional.cross_entropy),
    "mlp": (mlp, functional.cross_entropy),
    "cnn": (cnn, functional.cross_entropy),
    "regression": (partial(nn.Linear, 4, 1), functional.mse_loss),
    "task": (normed, functional.cross_entropy),
}


@pytest.mark.parametrize("name", TWINS)
def test_without_noise_the_gradient_is_that_of_opacus(name, named, monkeypatch):
    monkeypatch.setattr(Budget, "noise", lambda *_: 0.0)
    rng, keys = np.random.default_rng(0), {"model": name}
    if name == "task":
        keys = named(normed, data=points)
    elif name == "regression":
        np.savez("data.npz", x=rng.normal(size=(200, 4)), y=rng.normal(size=200))
        keys = {"dataset": "data.npz"}
    keys |= PRIVATE | {"batch-size": 0, "local-samples": 24, "weight-decay": 0}
    task = planned(keys).task
    w = task.initial() + rng.normal(0, 0.1, task.initial().shape).astype(np.float32)
    x, y = map(torch.tensor, task.data.train.take(task.shards[0]))

    make, loss = TWINS[name]
    nn.utils.vector_to_parameters(torch.tensor(w), (module := make()).parameters())
    loss(GradSampleModule(module)(x.flatten(1)), y).backward()
    norms = torch.cat([p.grad_sample.flatten(1) for p in module.parameters()], 1).norm(dim=1)
    clip = float(norms.median())  # so half are clipped
    sgd = torch.optim.SGD(module.parameters(), lr=1)
    DPOptimizer(sgd, noise_multiplier=0, max_grad_norm=clip, expected_batch_size=24).pre_step()
    theirs = torch.cat([p.grad.flatten() for p in module.parameters()])

    ours = gradient(planned(keys, {"clip-norm": clip}), w)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5 * clip)


def test_the_noise_has_the_stated_size_whatever_the_size_of_the_batch():
    plan = planned(PRIVATE, {"model": "mlp", "batch-size": 1, "clip-norm": 0.5})
    noise = Budget(3, 1e-6, 10).noise(1 / len(plan.task.shards[0]))
    # A third of these batches are empty. The others' few gradients are lost in the noise.
    each = np.array([gradient(plan, plan.initial(), step) for step in range(10)]) / (0.5 * noise)
    np.testing.assert_allclose(each.std(axis=1), 1, rtol=0.05)
    assert stats.kstest(each.ravel(), "norm").pvalue > 0.001
    assert abs(np.corrcoef(each) - np.eye(10)).max() < 0.1


def test_a_batch_is_a_poisson_sample_divided_by_its_expected_size(monkeypatch):
    monkeypatch.setattr(Budget, "noise", lambda *_: 0.0)
    np.savez("data.npz", x=np.ones((500, 3)), y=np.full(500, 9.5))  # all gradients are the same
    plan = planned(PRIVATE, {"dataset": "data.npz", "batch-size": 8, "rounds": 500})
    sizes = np.array([8 * np.linalg.norm(gradient(plan, plan.initial(), n)) for n in range(500)])
    np.testing.assert_allclose(sizes, sizes.round(), atol=1e-4)
    assert sizes.mean() == pytest.approx(8, abs=0.4)
    assert sizes.var() == pytest.approx(8 * (1 - 8 / 80), rel=0.2)


def test_the_systems_entropy_gives_the_same_distributions(monkeypatch):
    monkeypatch.setattr("os.urandom", np.random.default_rng(0).bytes)
    assert stats.kstest(gaussian(20_001, from_entropy), "norm").pvalue > 0.001
    assert len(poisson_sample(np.arange(10**5), 0.1, from_entropy)) == pytest.approx(1e4, abs=400)


@pytest.mark.parametrize("model", ["linear", "mlp", "cnn"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38, 1e15])
def test_no_sample_moves_the_sum_by_more_than_the_clipping_norm(model, value):
    trainer, rng = planned(PRIVATE, {"model": model}).task.trainer, np.random.default_rng(0)
    x, y = trainer.data.train.take(np.arange(6))
    x[0] = value
    trainer = replace(trainer, data=replace(trainer.data, train=Samples(x, y, 1)))
    w = trainer.initial() + rng.normal(0, 0.1, trainer.initial().shape).astype(np.float32)
    sums = [clipped_sum(trainer, 0, w, np.arange(first, 6), 0.5, rng.random) for first in (0, 1)]
    assert np.linalg.norm(sums[0] - sums[1]) <= 0.5 + 1e-5 < np.linalg.norm(sums[1])


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(dim=0) / 2


def test_a_layer_that_mixes_samples_never_sees_two(named):
    trainer = planned(named(lambda: normed(Centred()), data=points)).task.trainer
    total = partial(clipped_sum, trainer, 0, trainer.initial(), clip_norm=1, uniform=np.zeros)
    np.testing.assert_allclose(total(np.arange(2)), total(np.array([0])) + total(np.array([1])))


def test_each_sample_has_its_own_dropout(named):
    trainer = planned(PRIVATE, named(lambda: normed(nn.Dropout()), data=points)).task.trainer
    rows, uniform = np.zeros(20, np.intp), np.random.default_rng(0).random
    assert clipped_sum(trainer, 0, trainer.initial(), rows, 1, uniform)[:32].all()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.detach().sum()
        return x


class LazyShift(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first, self.shift = first, None

    def forward(self, x):
        if self.shift is None:
            self.shift = nn.Parameter(self.first(x.detach()[0]))
        return x - self.shift


WEIGHTS = torch.tensor([1.0, 1.0, 1.5])


def weighted(scores, y):
    return WEIGHTS[y] * functional.cross_entropy(scores, y, reduction="none")


@pytest.mark.parametrize(
    ("norm", "loss"),
    [
        (partial(LazyShift, torch.randn_like), None),
        (partial(nn.LazyLinear, 8), weighted),
        (nn.Dropout, partial(functional.cross_entropy, weight=WEIGHTS, reduction="sum")),
    ],
)
def test_lazy_layers_and_weights_that_can_be_honoured_are_taken(named, norm, loss):
    plan = planned(PRIVATE, named(lambda: normed(norm()), loss, points))
    assert gradient(plan, plan.initial()).all()


@pytest.mark.parametrize(
    ("norm", "fields", "reason"),
    [
        (partial(nn.BatchNorm1d, 8), {}, "BatchNorm '1' mixes"),
        (partial(nn.BatchNorm1d, 8, track_running_stats=False), {}, "BatchNorm '1' mixes"),
        (Counting, {}, "changes 1.total"),
        (nn.Identity, {"loss": nn.CrossEntropyLoss(torch.arange(1.0, 4))}, "class's weight"),
        (nn.Dropout, {"loss": partial(functional.cross_entropy, weight=WEIGHTS)}, "not the mean"),
        (nn.Identity, {"loss": lambda s, y: weighted(s, y) / WEIGHTS[y].mean()}, "not the mean"),
        (Centred, {}, "not the mean"),
        (partial(LazyShift, torch.clone), {}, "first 1.shift from the samples"),
        (nn.Identity, {"optimizer": torch.optim.LBFGS}, "needs the loss"),
    ],
)
def test_a_task_that_would_leak_is_refused(named, norm, fields, reason):
    with pytest.raises(ConfigError, match=f"epsilon cannot be honoured.*{reason}"):
        planned(PRIVATE, named(lambda: normed(norm()), data=points, **fields))


def test_a_task_learns_with_its_own_optimiser_and_a_frozen_batchnorm(named):
    optimizer = partial(torch.optim.Adam, lr=0.1)
    task = named(lambda: normed(nn.BatchNorm1d(8).eval()), data=points, optimizer=optimizer)
    run = simulate(**task, algorithm="local", nodes=1, epsilon=8, rounds=20, batch_size=24)
    assert run.summary["accuracy"]["mean"] > 0.8
    assert run.summary["privacy"]["steps"] == 20


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 2, sparse=True)

    def forward(self, tokens):
        return self.table(tokens).mean(dim=1)


def test_the_rows_that_move_do_not_show_which_tokens_a_node_has(named):
    tokens = torch.arange(40)[:, None].repeat(1, 3) % 4
    optimizer = partial(torch.optim.SGD, lr=0.1)
    task = named(Words, data=lambda: (tokens, tokens[:, 0] % 2), optimizer=optimizer)
    host = planned(PRIVATE, task, {"algorithm": "local"}).host([0])
    before = host.states[0]["w"]
    host.step({})
    assert (host.states[0]["w"] != before).all()
