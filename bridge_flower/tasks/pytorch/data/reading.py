"""The samples that a user's task returns: arrays stay in memory, and a `Dataset` is streamed."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    StackDataset,
    TensorDataset,
    default_collate,
)

from bridge_flower.common import ConfigError, Indices, Mask, users_code
from bridge_flower.common.gpu import as_numpy
from bridge_flower.data.assembly import REGRESSION, assemble, held_out, joined_labels
from bridge_flower.data.own_data import MAX_BYTES, TEST, TRAIN, checked_samples
from bridge_flower.data.samples import Dataset, Samples
from bridge_flower.tasks.pytorch.data.batches import TorchBatch, collate, is_array, leaves, parsed
from bridge_flower.tasks.pytorch.data.stream import LabelRange, Read, Streamed, checked_inputs
from bridge_flower.tasks.task_import import following_import
from bridge_flower.tasks.torch_state import seeded_outside_torch
from bridge_flower.tasks.torch_task import find_task

_SOURCE = "the task's data"
_READ_ONCE = (
    "The task's data cannot be indexed, so it was read into memory once, and any random "
    "augmentation is fixed. A Dataset with __getitem__ and __len__ is read batch by batch."
)
_UNREPEATABLE = (
    "The task's data gave two different batches for one seed, so this run cannot be repeated. Draw "
    "from the global generator of torch, NumPy or Python, and not from one of the data set's own."
)
_SAMPLES_AT_ONCE = 32
_MOST_LABEL_BYTES = 2**26


def load_tasks_data(task: str, problem: str, test_share: float) -> Dataset:
    """Return the samples to train on and to test on, which the task may have set apart itself."""
    source = _Source(task)
    with following_import(task, 0), users_code("The task's data"):
        parts = source.parts
        if source.collate_fn or not all(map(_stays_in_memory, parts.values())):
            data = _streamed(source, problem, test_share)
        else:
            samples = {
                name: checked_samples(f"In the task's {name} data", x, y, tokens=True)
                for name, (x, y) in parts.items()
            }
            data = assemble(_SOURCE, samples, problem, test_share)
    return replace(data, warnings=[*data.warnings, *[_READ_ONCE] * source.was_read_once])


@dataclass
class _Source:
    """What the task's `data` returns. It is not pickled: another process calls `data` again."""

    task: str
    was_read_once: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Source, (self.task,)

    @cached_property
    def collate_fn(self) -> Any:
        return find_task(self.task).collate_fn

    @cached_property
    def parts(self) -> dict[str, Any]:
        """Each is a pair of arrays, or a `Dataset` or a `DataLoader` that can be indexed."""
        fetch: Any = find_task(self.task).data
        return {name: self._indexable(part) for name, part in _parts_of(fetch()).items()}

    def read(self, name: str, places: Indices) -> TorchBatch:
        if "parts" not in vars(self):
            find_task(self.task)
            with following_import(self.task, 0):
                _ = self.parts
        part, join = self.parts[name], self.collate_fn
        if isinstance(part, DataLoader):
            join, part = join or part.collate_fn, part.dataset
        elif isinstance(part, tuple):
            part = StackDataset(*part)
        many = getattr(part, "__getitems__", None)
        samples = many(places.tolist()) if many else [part[place] for place in places.tolist()]
        return parsed((collate if join in (None, default_collate) else join)(samples), len(places))

    def _indexable(self, part: Any) -> Any:
        if type(part) is TensorDataset and len(part.tensors) == 2 and not self.collate_fn:
            part = part.tensors
        if isinstance(part, tuple | list) and len(part) == 2 and all(map(is_array, part)):
            return as_numpy(part[0]), as_numpy(part[1])
        if isinstance(part, Mapping):
            return StackDataset(**part)
        loader = part if isinstance(part, DataLoader) else DataLoader(part, batch_size=512)
        if loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset):
            return list(part) if isinstance(part, tuple) else part
        self.was_read_once = True
        return _read_once(loader)


def _parts_of(found: Any) -> dict[str, Any]:
    if isinstance(found, Mapping) and TRAIN in found:
        tests = [found[name] for name in ("validation", TEST) if name in found]
        found = found[TRAIN], *tests[:1]
    elif not (isinstance(found, tuple | list) and len(found) == 2 and not is_array(found[0])):
        found = [found]
    return dict(zip((TRAIN, TEST), found, strict=False))


def _stays_in_memory(part: Any) -> bool:
    """Samples in memory would lose the shape and the type of the labels of tokens or pixels."""
    if not isinstance(part, tuple):
        return False
    y = part[1]
    return bool(y.dtype.kind not in "iu" or not y.ndim or y.size <= len(y))


def _read_once(loader: DataLoader[Any]) -> tuple[Any, Any]:
    xs, ys, size = [], [], 0
    for batch in loader:
        if not (isinstance(batch, tuple | list) and len(batch) == 2):
            raise ConfigError(
                "Data that cannot be indexed must yield pairs (x, y). For any other form, return "
                "a list of samples, or a Dataset with __getitem__ and __len__."
            )
        xs.append(as_numpy(batch[0]))
        ys.append(as_numpy(batch[1]))
        if (size := size + xs[-1].nbytes + ys[-1].nbytes) > MAX_BYTES:
            raise ConfigError(f"The task's data is over {MAX_BYTES // 2**30} GiB. Use less.")
    return np.concatenate(xs), np.concatenate(ys)


def _places(name: str, part: Any) -> Indices:
    """Return the places of the samples that one pass gives, in its order."""
    if isinstance(part, DataLoader):
        rows: Any = range(len(part.dataset))  # type: ignore[arg-type]
        loader = DataLoader(rows, batch_sampler=part.batch_sampler, generator=part.generator)
    else:
        rows = range(len(StackDataset(*part) if isinstance(part, tuple) else part))
        loader = DataLoader(rows, batch_size=512)
    if not (batches := list(loader)):
        raise ConfigError(f"The task's {name} data has no samples.")
    return np.concatenate(batches)


def _streamed(source: _Source, problem: str, test_share: float) -> Dataset:
    places, scans = dict[str, Indices](), dict[str, _Scan]()
    for name, part in source.parts.items():
        places[name] = _places(name, part)
        count = len(places[name])
        held = np.zeros(count, bool) if TEST in source.parts else held_out(count, test_share)
        with seeded_outside_torch(0):
            scans[name] = _Scan(partial(source.read, name), places[name], ~held)
    widths = {scan.width for scan in scans.values()}
    kept = len(widths) == 1 and 0 not in widths
    parts = {name: Samples(places[name][:, None], scans[name].labels(kept), 1) for name in scans}
    data = assemble(_SOURCE, parts, problem if widths == {1} else REGRESSION, test_share)

    classes, first = None, scans[TRAIN]
    if data.classes:
        labels = joined_labels(_SOURCE, parts)
        numeric = labels.dtype.kind in "if"
        classes = np.unique(labels) if numeric else np.array(data.legend["classes"])
    first.checksum.update(data.train.labels.data)
    about = first.shape, _joined([s.label_range for s in scans.values()]), classes

    def streamed(samples: Samples, name: str) -> Streamed:
        read, checksum = partial(source.read, name), first.checksum.hexdigest()
        return Streamed(samples.inputs, samples.labels, scans[name].white, read, *about, checksum)

    train = streamed(data.train, TRAIN)
    test = train if data.test is data.train else streamed(data.test, list(scans)[-1])
    return replace(data, train=train, test=test, warnings=[_UNREPEATABLE] * (not _repeats(train)))


def _joined(ranges: list[LabelRange]) -> LabelRange:
    least, most, whole, one_hot = zip(*ranges, strict=True)
    return LabelRange(min(least), max(most), all(whole), all(one_hot))


def _repeats(samples: Streamed) -> bool:
    rows = np.arange(min(8, len(samples)))
    once, again = ([x.tobytes() for x in samples.batch(rows, 0).arrays] for _ in range(2))
    return once == again


class _Scan:
    """One pass over a `Dataset` before a run, for what must be known of it in advance.

    It keeps the labels, unless they are large or of varying size, and a checksum of the rest.
    """

    def __init__(self, read: Read, places: Indices, counted: Mask) -> None:
        """Only the samples that are `counted` enter the checksum, if they can be told apart."""
        self.checksum, self.label_range = hashlib.sha256(), LabelRange()
        self.shape: tuple[int, ...] = ()
        self.white = 1
        self._label_checksum = hashlib.sha256()
        self._labels: list[NDArray[Any]] | None = []
        self._means: list[NDArray[Any]] = []
        for start in range(0, len(places), _SAMPLES_AT_ONCE):
            group = slice(start, start + _SAMPLES_AT_ONCE)
            batch = read(places[group])
            self._add_inputs(batch, counted[group], first=not start)
            self._add_labels(batch, len(places))

    @property
    def width(self) -> int:
        """How many labels a sample has, or 0 if they were not kept."""
        return self._labels[0].shape[1] if self._labels else 0

    def labels(self, whole: bool) -> NDArray[Any]:
        """Return a row for each sample: its labels if they are wanted `whole`, or their mean."""
        if whole and self._labels:
            return np.concatenate(self._labels)
        self.checksum.update(self._label_checksum.digest())
        return np.concatenate(self._means)[:, None]

    def _add_inputs(self, batch: TorchBatch, counted: Mask, first: bool) -> None:
        if batch.array is None:
            arrays, texts = batch.arrays, [v for v in leaves(batch.inputs) if isinstance(v, str)]
            self.checksum.update(repr(texts).encode())
        else:
            arrays = [checked_inputs(batch.array)[counted]]
            self.white = 255 if arrays[0].dtype == np.uint8 else 1
        for array in arrays:
            self.checksum.update(array.tobytes())
        if first and arrays:
            self.shape = arrays[0].shape[1:]

    def _add_labels(self, batch: TorchBatch, total: int) -> None:
        y, means = batch.labels, np.zeros(batch.count)
        rows = y.reshape(len(y), -1) if y is not None and len(y) == batch.count else None
        if y is not None and y.size and y.dtype.kind in "if":
            if not np.isfinite(y).all():
                raise ConfigError("A label of the task's data is NaN or infinite. Leave it out.")
            self.label_range = self.label_range.including(y)
            self._label_checksum.update(y.tobytes())
            means = means if rows is None else rows.mean(axis=1)
        self._means.append(means)
        if rows is None or self.width not in (0, rows.shape[1]):
            self._labels = None
        elif self._labels is not None:
            fits = rows.shape[1] == 1 or rows[0].nbytes * total <= _MOST_LABEL_BYTES
            self._labels.append(rows.copy())
            self._labels = self._labels if fits else None
