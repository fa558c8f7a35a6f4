"""The kinds of input, each with the triggers that suit it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bridge_flower.common import ConfigError
from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.repair import Unrepairable
from bridge_flower.tasks.repair.classifier import Classifier, labels_of
from bridge_flower.tasks.repair.inputs.base import Inputs, values_in
from bridge_flower.tasks.repair.inputs.embedding import embedding_of
from bridge_flower.tasks.repair.inputs.numbers import Images, Table
from bridge_flower.tasks.repair.inputs.text import Text


def inputs_of(classifier: Classifier, batches: Sequence[TorchBatch]) -> Inputs:
    try:
        arrays = [values_in(batch) for batch in batches]
    except ConfigError as error:
        raise Unrepairable(str(error)) from None
    may_be_ids = arrays[0].ndim == 2 and not arrays[0].is_floating_point()
    if may_be_ids and (layer := embedding_of(classifier, batches[0])):
        return _text(classifier, layer, arrays)
    if arrays[0].ndim < 2 or len({array.shape[1:] for array in arrays}) > 1:
        raise Unrepairable("The clean samples must be texts, or images or rows of one shape.")
    x = torch.cat(arrays).float()
    if x.ndim == 2:
        return Table.of(x, torch.cat([labels_of(batch) for batch in batches]))
    return Images(x.min().expand(x.shape[1:]), x.max().expand(x.shape[1:]))


def _text(classifier: Classifier, layer: str, arrays: Sequence[Tensor]) -> Text:
    vectors = classifier.module.get_submodule(layer).get_parameter("weight").detach().float().cpu()
    uses = torch.cat([ids.ravel() for ids in arrays]).bincount(minlength=len(vectors))
    # A small vocabulary may have no unseen token, and then its rarest stand in.
    rare = (uses <= uses.kthvalue(max(1, len(uses) // 4)).values).nonzero().ravel()
    return Text(layer, rare, vectors[rare], int(uses.argmax()))
