"""The kinds of input, each with the triggers that suit it."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from bridge_flower.common import ConfigError
from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.repair import Unrepairable
from bridge_flower.tasks.repair.classifier import Classifier, labels_of
from bridge_flower.tasks.repair.inputs.base import Inputs, values_in
from bridge_flower.tasks.repair.inputs.numbers import Images, Table
from bridge_flower.tasks.repair.inputs.text import Text
from bridge_flower.tasks.repair.samples import rows_of


def inputs_of(classifier: Classifier, batches: Sequence[TorchBatch]) -> Inputs:
    try:
        arrays = [values_in(batch) for batch in batches]
    except ConfigError as error:
        raise Unrepairable(str(error)) from None
    may_be_ids = arrays[0].ndim == 2 and not arrays[0].is_floating_point()
    if may_be_ids and (layer := _embedding(classifier, rows_of(batches[0], slice(2)))):
        return _text(classifier, layer, arrays)
    if arrays[0].ndim < 2 or len({array.shape[1:] for array in arrays}) > 1:
        raise Unrepairable("The clean samples must be texts, or images or rows of one shape.")
    x = torch.cat(arrays).float()
    if x.ndim == 2:
        return Table.of(x, torch.cat([labels_of(batch) for batch in batches]))
    return Images(x.min().expand(x.shape[1:]), x.max().expand(x.shape[1:]))


def _embedding(classifier: Classifier, batch: TorchBatch) -> str:
    """Return the name of the layer that is given a batch's ids, if there is one."""
    ids, readers = values_in(batch), list[str]()

    def note(name: str, layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        readers.extend([name] * bool(given and given[0].cpu().equal(ids.to(given[0].dtype))))

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in classifier.module.named_modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
        classifier(batch)
    return next(iter(readers), "")


def _text(classifier: Classifier, layer: str, arrays: Sequence[Tensor]) -> Text:
    vectors = classifier.module.get_submodule(layer).get_parameter("weight").detach().float().cpu()
    uses = torch.cat([ids.ravel() for ids in arrays]).bincount(minlength=len(vectors))
    # A small vocabulary may have no unseen token, and then its rarest stand in.
    rare = (uses <= uses.kthvalue(max(1, len(uses) // 4)).values).nonzero().ravel()
    return Text(layer, rare, vectors[rare], int(uses.argmax()))
