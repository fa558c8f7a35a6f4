"""Tuning a trigger against a model, and against a copy that has unlearned it.

This follows A3FL (Zhang et al., NeurIPS 2023): signed gradient steps lower the sum of both models'
losses. It takes far fewer steps at a time than the authors' code, and weighs the two losses alike.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bridge_flower.attacks.triggers import Array, Pattern, Tokens, Trigger, main_array, with_array
from bridge_flower.common import ConfigError, users_code
from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.repair.classifier import Classifier, labels_of
from bridge_flower.tasks.repair.inputs.base import values_in
from bridge_flower.tasks.repair.inputs.embedding import embedding_of, shifted_scores

UNLEARNING_STEPS, UNLEARNING_RATE = 3, 0.003
STEPS, STEP = 5, 0.04
"""A step moves each value by this share of its range."""
CANDIDATES = 4
"""So many tokens, those that the gradient favours most, are tried beside the present one."""


@torch.enable_grad()
def tuned(trigger: Trigger, target: int, module: nn.Module, batch: TorchBatch, white: int) -> Array:
    """Return better values for a trigger. The batch's inputs have been divided by `white`."""
    model, labels = Classifier.of(module, batch), torch.full((batch.count,), target)
    with users_code("Tuning the trigger"):
        if isinstance(trigger, Tokens):
            models = model, _unlearned(model, _marked(batch, trigger))
            return _best_token(trigger, models, batch, labels)
        assert isinstance(trigger, Pattern)
        values = torch.tensor(trigger.values)
        low, high = torch.tensor(trigger.low), torch.tensor(trigger.high)
        models = model, _unlearned(model, _overlaid(batch, trigger, values / white))
        for _ in range(STEPS):
            marked = _overlaid(batch, trigger, values.requires_grad_() / white)
            [slope] = torch.autograd.grad(_loss(models, marked, labels), values)
            values = (values.detach() - STEP * (high - low) * slope.nan_to_num().sign()).clamp(
                low, high
            )
        return values.numpy()


def _unlearned(model: Classifier, marked: TorchBatch) -> Classifier:
    """Return a copy that has been trained to give marked samples their true classes."""
    copy = model.copy()
    trained = [each for each in copy.module.parameters() if each.requires_grad]
    optimiser = torch.optim.Adam(trained, UNLEARNING_RATE)
    for _ in range(UNLEARNING_STEPS):
        optimiser.zero_grad()
        torch.autograd.backward(_loss([copy], marked, labels_of(marked)), inputs=trained)
        optimiser.step()
    return copy


def _loss(models: Sequence[Classifier], batch: TorchBatch, labels: Tensor) -> Tensor:
    return torch.stack([functional.cross_entropy(model(batch), labels) for model in models]).sum()


def _marked(batch: TorchBatch, trigger: Trigger) -> TorchBatch:
    return replace(batch, inputs=trigger.marked(batch.inputs))


def _overlaid(batch: TorchBatch, pattern: Pattern, values: Tensor) -> TorchBatch:
    """As `_marked`, with a gradient by the values."""
    path, given = main_array(batch.inputs)
    x, opacity = torch.as_tensor(given).to(values.dtype, copy=True), torch.tensor(pattern.opacity)
    x[pattern.place] = (1 - opacity) * x[pattern.place] + opacity * values
    return replace(batch, inputs=with_array(batch.inputs, path, x))


def _best_token(
    trigger: Tokens, models: Sequence[Classifier], batch: TorchBatch, labels: Tensor
) -> Array:
    """The gradient ranks the rare tokens only to first order, so the best few are tried."""
    marked = _marked(batch, trigger)
    rises = torch.stack([_rises(model, trigger, marked, labels) for model in models]).sum(0)
    best = trigger.rare[rises.argsort(stable=True)[:CANDIDATES].numpy()]

    @torch.no_grad()
    def loss_with(values: Array) -> float:
        return float(_loss(models, _marked(batch, trigger.with_values(values)), labels))

    return min([trigger.values, *best[:, None]], key=loss_with)


def _rises(model: Classifier, trigger: Tokens, marked: TorchBatch, labels: Tensor) -> Tensor:
    """Return how much the loss would rise with each rare token in the place of the trigger's."""
    name = embedding_of(model, marked)
    if not isinstance(layer := model.module.get_submodule(name), nn.Embedding):
        raise ConfigError(
            "backdoor-tuned needs the tokens to go into an nn.Embedding. Use backdoor-projected."
        )
    ids = values_in(marked)
    shifts = torch.zeros(*ids.shape, layer.embedding_dim, requires_grad=True)
    loss = functional.cross_entropy(shifted_scores(model, name, marked, shifts), labels)
    slope = torch.autograd.grad(loss, shifts)[0][ids == int(trigger.values[0])].sum(0)
    return layer.weight.detach()[np.asarray(trigger.rare)].cpu().float() @ slope
