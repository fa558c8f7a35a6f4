"""The layer that reads a batch's tokens, through which a gradient reaches them."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.repair.classifier import Classifier
from bridge_flower.tasks.repair.inputs.base import values_in
from bridge_flower.tasks.repair.samples import rows_of


def embedding_of(classifier: Classifier, batch: TorchBatch) -> str:
    """Return the name of the layer that is given a batch's ids, if there is one."""
    ids, readers = values_in(batch := rows_of(batch, slice(2))), list[str]()

    def note(name: str, layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        readers.extend([name] * _are(ids, given))

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in classifier.module.named_modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
        classifier(batch)
    return next(iter(readers), "")


def shifted_scores(classifier: Classifier, layer: str, batch: TorchBatch, shifts: Tensor) -> Tensor:
    """Return the logits with a shift added to each token's embedding, and to no other ids'."""
    ids = values_in(batch)

    def shifted(layer: nn.Module, given: tuple[Tensor, ...], found: Tensor) -> Tensor:
        fits = found.shape == shifts.shape and _are(ids, given)
        return found + shifts.to(found) if fits else found

    with classifier.module.get_submodule(layer).register_forward_hook(shifted):
        return classifier(batch)


def _are(ids: Tensor, given: tuple[Tensor, ...]) -> bool:
    return bool(given and given[0].cpu().equal(ids.to(given[0].dtype)))
