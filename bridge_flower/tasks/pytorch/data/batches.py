"""A batch of the user's samples, in whichever form their data set or `collate_fn` gives it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from bridge_flower.common import ConfigError
from bridge_flower.common.gpu import as_numpy

LABEL_KEYS = ("labels", "label", "targets", "target", "y")
"""What the labels may be called, in a dict or among the arguments of `forward`."""


@dataclass(frozen=True)
class TorchBatch:
    count: int
    inputs: tuple[Any, ...]
    """All but the labels. It is usually one array, or one dict."""
    labels: NDArray[Any] | None
    label_key: str = ""
    """Where the labels were, if the batch was a dict."""

    @property
    def array(self) -> NDArray[Any] | None:
        """The input, if that is one array with a row for each sample."""
        first, *others = self.inputs
        return first if isinstance(first, np.ndarray) and not others else None

    @property
    def arrays(self) -> list[NDArray[Any]]:
        """All the arrays among the inputs."""
        return [as_numpy(value) for value in leaves(self.inputs) if is_array(value)]

    def only(self, row: int) -> "TorchBatch":
        """Return one sample, padded and augmented as it is here."""

        def cut(value: Any) -> Any:
            return value[row : row + 1] if is_array(value) and len(value) == self.count else value

        return TorchBatch(1, mapped(self.inputs, cut), cut(self.labels), self.label_key)


def collate(samples: list[Any]) -> Any:
    """Torch's default, except that a list of numbers is one array, and not many fields."""
    return default_collate([_with_arrays(sample) for sample in samples])


def parsed(batch: Any, count: int) -> TorchBatch:
    """Tell the labels from the inputs. They are in a dict by name, and otherwise last."""
    if isinstance(batch, Mapping):
        names = ("mask",) if set(batch) == {"image", "mask"} else LABEL_KEYS
        key = next((name for name in names if name in batch), "")
        inputs = {name: value for name, value in batch.items() if name != key}
        return TorchBatch(count, (inputs,), _labels(batch[key]) if key else None, key)
    *fields, last = batch if isinstance(batch, tuple | list) else [batch]
    fields, labels = (fields, _labels(last)) if fields else ([last], None)
    if len(fields) == 1 and is_array(x := fields[0]) and x.shape[:1] == (count,):
        return TorchBatch(count, (as_numpy(x),), labels)
    return TorchBatch(count, tuple(mapped(fields, _as_tensor)), labels)


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply a function to all that nested dicts, lists and tuples hold."""
    if isinstance(value, Mapping):
        return {key: mapped(each, change) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(each, change) for each in value)
    return change(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(value, found.append)
    return found


def is_array(value: object) -> bool:
    return hasattr(value, "__array__")


def _as_tensor(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def _labels(values: Any) -> NDArray[Any]:
    if (labels := as_numpy(values)).dtype.kind not in "biufSUT" or not labels.ndim:
        raise ConfigError(
            f"A batch's labels must be an array of numbers, or texts. They are {values!r:.100}."
        )
    return labels.astype(np.int64) if labels.dtype.kind in "bu" else labels


def _with_arrays(sample: Any) -> Any:
    def field(value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(each, Number) for each in leaves(value)):
            return torch.tensor(value)
        return _with_arrays(value)

    if isinstance(sample, Mapping):
        return {key: field(value) for key, value in sample.items()}
    return tuple(map(field, sample)) if isinstance(sample, tuple | list) else sample
