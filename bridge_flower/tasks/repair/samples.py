"""Clean samples, from whichever form the user has them in."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from bridge_flower.common import ConfigError
from bridge_flower.data.trusted import MOST_FOR_REPAIR
from bridge_flower.tasks.pytorch.data.batches import (
    TorchBatch,
    collate,
    is_array,
    leaves,
    mapped,
    parsed,
)

BATCH = 128
"""The most samples that go into a module at once."""
_FORMS = "a pair (inputs, labels), a dict of arrays, a Dataset or a DataLoader"


def batches_in(samples: Any) -> list[TorchBatch]:
    """Read the samples into memory. Of very many, a fixed random choice is kept."""
    batches, count = list[TorchBatch](), 0
    for batch in _batches(samples):
        if not all(np.isfinite(a).all() for a in batch.arrays if a.dtype.kind == "f"):
            raise ConfigError("The clean samples hold NaN or infinity.")
        batches.append(batch)
        if (count := count + batch.count) >= MOST_FOR_REPAIR:
            break
    if not count:
        raise ConfigError("There are no clean samples.")
    return batches


def rows_of(batch: TorchBatch, rows: Any) -> TorchBatch:
    def taken(value: Any) -> Any:
        return value[rows] if _has_rows(value, batch.count) else value

    labels = taken(batch.labels)
    return replace(batch, count=len(labels), inputs=mapped(batch.inputs, taken), labels=labels)


def in_pieces(batch: TorchBatch) -> Iterator[TorchBatch]:
    return (rows_of(batch, slice(at, at + BATCH)) for at in range(0, batch.count, BATCH))


def joined(batches: Sequence[TorchBatch]) -> list[TorchBatch]:
    """Join the batches of one shape. Texts that were padded to other lengths stay apart."""
    groups: dict[Any, list[TorchBatch]] = {}
    for batch in batches:
        groups.setdefault(tuple(a.shape[1:] for a in batch.arrays), []).append(batch)
    return [_joined(group) for group in groups.values()]


def _joined(batches: Sequence[TorchBatch]) -> TorchBatch:
    first, columns = batches[0], zip(*(batch.arrays for batch in batches), strict=True)

    def whole(value: Any) -> Any:
        column = next(columns) if is_array(value) else ()
        return np.concatenate(column) if _has_rows(value, first.count) else value

    labels: NDArray[Any] = np.concatenate([np.asarray(batch.labels) for batch in batches])
    return replace(first, count=len(labels), inputs=mapped(first.inputs, whole), labels=labels)


def _batches(samples: Any) -> Iterator[TorchBatch]:
    is_pair = isinstance(samples, tuple | list) and any(map(is_array, samples))
    if is_pair or isinstance(samples, Mapping):
        whole = _parsed(samples)
        yield from in_pieces(rows_of(whole, _chosen(whole.count)))
        return
    if isinstance(samples, list | tuple) and all(isinstance(each, TorchBatch) for each in samples):
        yield from samples
        return
    if isinstance(samples, str) or is_array(samples) or not isinstance(samples, Iterable | Dataset):
        raise ConfigError(f"The clean samples must be {_FORMS}; got {samples!r:.60}.")
    if not isinstance(samples, DataLoader):
        order = _chosen(len(samples)).tolist() if hasattr(samples, "__len__") else None  # type: ignore[arg-type]
        # A loader draws a seed, which must not come from the user's generator.
        samples = DataLoader(
            cast(Dataset[Any], samples),
            BATCH,
            sampler=order,
            collate_fn=collate,
            generator=torch.Generator(),
        )
    for batch in samples:
        yield from in_pieces(_parsed(batch))


def _parsed(batch: Any) -> TorchBatch:
    arrays = [value for value in leaves(batch) if is_array(value) and np.ndim(value)]
    if not arrays:
        raise ConfigError(f"The clean samples hold no array. Give {_FORMS}.")
    found = parsed(batch, len(arrays[0]))
    if found.labels is None or len(found.labels) != found.count:
        raise ConfigError(f"Each clean sample needs a label. Give {_FORMS}.")
    return found


def _chosen(count: int) -> NDArray[np.int64]:
    """Many data sets are sorted by class, so their first samples would not do."""
    return np.sort(np.random.default_rng(0).permutation(count)[:MOST_FOR_REPAIR])


def _has_rows(value: Any, count: int) -> bool:
    return is_array(value) and np.shape(value)[:1] == (count,)
