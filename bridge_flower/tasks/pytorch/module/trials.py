"""A few steps before a run, whose results are thrown away, to find what cannot be honoured."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from bridge_flower.common import ConfigError, Vector, users_code
from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.pytorch.data.stream import batch_of
from bridge_flower.tasks.pytorch.loss.losses import tensors_in
from bridge_flower.tasks.pytorch.loss.targets import Positions
from bridge_flower.tasks.pytorch.module.base import checksum, frozen_parameters
from bridge_flower.tasks.pytorch.module.changes import Baseline, name_of
from bridge_flower.tasks.pytorch.module.model import TorchModel
from bridge_flower.tasks.pytorch.module.modes import LoneSamples

_ROUNDING = 0.03
"""The share by which two ways to one gradient may differ, in bfloat16."""
_UNREPEATABLE = (
    "The task gave two different losses for one batch and seed, so this run cannot be repeated. "
    "Draw from the global generator of torch, NumPy or Python, and keep counters in the module."
)


def check_training(model: TorchModel) -> list[str]:
    """Refuse what the model's first step has shown to be amiss, and return any warnings."""
    for name, parameter in frozen_parameters(model.module).items():
        if name in model.base and checksum(parameter) != model.base[name]:
            raise ConfigError(
                f"The task's model changes {name}, which is part of a frozen base that all nodes "
                "share. Make it a buffer, so that each node has its own."
            )
    return _check_outputs_count(model) + [_UNREPEATABLE] * (not _repeats(model))


def check_can_be_private(model: TorchModel) -> None:
    """Under DP-SGD each sample passes alone, and whatever its pass changes is thrown away."""
    with model.running(w := model.initial(), 0):
        layers = model.training().named_modules()
        norms = [path for path, layer in layers if _mixes_samples(layer)]
    loss, step = model.task.loss, model.first_step
    is_weighted = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and loss.weight is not None
    if norms:
        reason = f"the BatchNorm {norms[0]!r} mixes samples. Use GroupNorm, or freeze it"
    elif step.changes or step.shift is not None:
        changed = name_of(min(step.changes)) if step.changes else "its own parameters"
        reason = f"the task's model changes {changed} in training, without noise. Keep that fixed"
    elif is_weighted and getattr(loss, "reduction", "") == "mean":
        reason = "a weighted mean of one sample drops its class's weight. Set reduction='none'"
    elif built := _built_from_samples(model):
        reason = f"the task's model takes its first {built} from the samples. Draw it at random"
    else:
        with users_code("The task's loss on one sample, as epsilon needs,"):
            model.add_gradient(w, model.data.train, np.arange(1), 0 * w, (0, 0))
        if not _joins_samples(model):
            return
        reason = (
            "the task's loss on a batch is not the mean of its samples' losses, as when it divides "
            "by their weights. Each sample passes alone, so compute each one's loss by itself"
        )
    raise ConfigError(f"epsilon cannot be honoured: {reason}.")


def _built_from_samples(model: TorchModel) -> str:
    """Name an array of a lazy layer that other samples would have given other values."""
    if not model.maker.built:
        return ""
    train = model.data.train
    others = np.setdiff1d(np.arange(min(10, len(train))), model.trial_rows)
    twin = replace(model.maker, batch=batch_of(train, others, model.seed)).module()
    ours, theirs = (_baseline(module, model.maker.built) for module in (model.module, twin))
    return name_of(min(ours.differences(theirs), default=""))


def _baseline(module: nn.Module, paths: Collection[str]) -> Baseline:
    outers = [(path, layer) for path, layer in module.named_modules() if path in paths]
    layers = dict(each for path, outer in outers for each in outer.named_modules(prefix=path))
    return Baseline(layers, [*module.parameters()])


def _joins_samples(model: TorchModel) -> bool:
    """Say whether a batch's gradient is neither the mean nor the sum of its samples' gradients.

    A mean over tokens or pixels is let pass, since only the samples' lengths weigh in it.
    """
    train = model.data.train
    if isinstance(model.targets, Positions) or not model.targets.problem:
        return False
    _, firsts, counts = np.unique(train.labels, return_index=True, return_counts=True, axis=0)
    rarest = firsts[counts.argsort(kind="stable")]
    batch = batch_of(train, np.r_[rarest[:6], rarest[-1], rarest[-1], 0], 0)
    w = model.initial() + np.random.default_rng(0).normal(0, 1e-3, len(model.initial()))

    def gradient(part: TorchBatch, seed: int = 0) -> Vector:
        with model.running(w.astype(np.float32), seed):
            loss = model.judged(model.call(model.module.eval(), part), part).loss
            found = torch.autograd.grad(loss, [*model.trained.values()], allow_unused=True)
        return torch.cat([g.to_dense().flatten().float() for g in found if g is not None]).numpy()

    try:
        whole, each = gradient(batch), (gradient(batch.only(row)) for row in range(batch.count))
        if not np.allclose(whole, gradient(batch, 1)):  # it draws at random even in evaluation
            return False
        total = sum(each, 0 * whole)
    except Exception:  # a batch that cannot be cut up, as one of graphs, tells nothing
        return False
    errors = [np.linalg.norm(whole - total / count) for count in (1, batch.count)]
    return bool(min(errors) > _ROUNDING * np.linalg.norm(whole))


def _mixes_samples(layer: nn.Module) -> bool:
    return isinstance(layer, _BatchNorm) and (layer.training or not layer.track_running_stats)


def needs_two_samples(model: TorchModel) -> bool:
    """Say whether a normalisation layer has nothing to measure in a batch of one sample."""
    hooks, w = LoneSamples.on(model.module), model.initial()
    for hook in hooks:
        hook.seen = False
    model.add_gradient(w, model.data.train, np.arange(1), 0 * w, (0, 0))
    return any(hook.seen for hook in hooks)


def _repeats(model: TorchModel) -> bool:
    batch, w = batch_of(model.data.train, model.trial_rows, 0), model.initial()

    def loss() -> bytes:
        with model.running(w, 0):
            return model.loss_of(model.training(), batch).detach().double().numpy().tobytes()

    return model.on_device or loss() == loss()


def _check_outputs_count(model: TorchModel) -> list[str]:
    """Look for a head that would stay untrained, since only the logits go to the loss."""
    if not (unused := [n for n, rows in model.first_step.rows.items() if rows is None]):
        return []
    batch, reached = batch_of(model.data.train, model.trial_rows, 0), {}
    for training in (True, False):
        with model.running(model.initial(), model.seed_of((0, 0), 0)):
            output = model.call(model.training() if training else model.module.eval(), batch)
            if training and model.loss.sees_all_of(output):
                return []
            if others := [t.sum().abs() for t in tensors_in(output)[1:] if t.requires_grad]:
                torch.stack(others).sum().backward()  # type: ignore[no-untyped-call]
            named = list(model.trained.items())
            reached[training] = [named[n][0] for n in unused if named[n][1].grad is not None]
    advice = "Give the task a loss that takes the whole output, or freeze that part."
    if hidden := [name for name in reached[True] if name not in reached[False]]:
        raise ConfigError(
            f"The task's model has a further output in training, which no loss takes, so "
            f"{hidden[0]} would not be trained. {advice}"
        )
    return [f"No loss takes the output of {name}. {advice}" for name in reached[True][:1]]
