"""The kinds of input, each with the triggers that suit it."""

from collections.abc import Sequence

import torch

from bridge_flower.tasks.pytorch.data.batches import TorchBatch, as_array, is_array, leaves
from bridge_flower.tasks.repair import Unrepairable
from bridge_flower.tasks.repair.classifier import Classifier
from bridge_flower.tasks.repair.inputs.base import Inputs
from bridge_flower.tasks.repair.inputs.numbers import Images, Table


def inputs_of(classifier: Classifier, batches: Sequence[TorchBatch]) -> Inputs:
    """Of several inputs, take the largest."""
    fields = enumerate(leaves(batches[0].inputs))
    arrays = {at: as_array(field) for at, field in fields if is_array(field)}
    arrays = {at: a for at, a in arrays.items() if a.ndim > 1 and a.dtype.kind in "iuf"}
    if not arrays:
        raise Unrepairable("Only images, rows of numbers and token ids can be scanned or repaired.")
    place = max(arrays, key=lambda at: (arrays[at].size, arrays[at].max()))
    if any(b.arrays[0].shape[1:] != batches[0].arrays[0].shape[1:] for b in batches):
        raise Unrepairable("The clean samples must all have one shape, unless they are texts.")
    x = torch.cat([torch.tensor(as_array(leaves(b.inputs)[place])) for b in batches]).float()
    if x.ndim == 2:
        return Table(place, x.amin(0), x.amax(0))
    return Images(place, x.min().expand(x.shape[1:]), x.max().expand(x.shape[1:]))
