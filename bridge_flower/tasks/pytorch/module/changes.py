"""What a pass through a module changes in it: buffers, attributes and frozen parameters.

One module serves many nodes. Each node keeps its own changes, which are applied before a pass and
undone after it, so that between passes the module is as the user made it.
"""

import copy
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Changes = dict[str, Any]
"""The values that differ from those of a new module, each under `kind:layer:name`."""

PARAMETER, BUFFER, ATTRIBUTE = "parameter", "buffer", "attribute"

_TORCHS_OWN = frozenset(vars(nn.Module()))
_SCALARS = (type(None), bool, int, float, str, np.bool_, np.integer, np.floating)
_OPAQUE, _ABSENT = object(), object()
"""In place of a copy: of what is neither numbers nor text, and of an entry that does not exist."""


class Baseline:
    """A module's values as they were when this was made."""

    def __init__(self, layers: Mapping[str, nn.Module], parameters: Collection[Tensor]) -> None:
        """Of the parameters, only those given are watched, since each is copied."""
        self._layers, self._watched = dict(layers), set(map(id, parameters))
        self._modes = [(vars(layer), layer.training) for layer in layers.values()]
        self._stores: dict[str, Any] = {
            f"{kind}:{path}:": store
            for path, layer in layers.items()
            for kind, store in (
                (PARAMETER, layer._parameters),
                (BUFFER, layer._buffers),
                (ATTRIBUTE, vars(layer)),
            )
        }
        self._stores |= {
            f"{ATTRIBUTE}:{path}.{name}:": vars(value)
            for path, layer in layers.items()
            for name, value in vars(layer).items()
            if _is_helper(value, layer)
        }
        self._held = {key: (value, _copy_of(value)) for key, value in self._entries()}

    def arrays(self) -> dict[str, Any]:
        """Return the tensors, arrays and lists that were there, but for any that autograd made."""
        return {
            key: value
            for key, (value, copied) in self._held.items()
            if isinstance(copied, Tensor | np.ndarray | list)
            and not getattr(value, "requires_grad", False)
        }

    def apply(self, changes: Changes, device: torch.device | None = None) -> None:
        """`device` is for tensors that take no other's place."""
        for key, value in changes.items():
            store, name = self._place(key)
            held = self._held.get(key, (None, None))[0]
            if isinstance(held, Tensor) and isinstance(value, Tensor) and _is_data(held):
                _overwrite(held, value)
            elif isinstance(held, dict) and isinstance(value, dict):  # it may be a `defaultdict`
                store[name] = copy.copy(held)
                store[name].clear()
                store[name].update(_copy_of(value, device))
            else:
                store[name] = _copy_of(value, device)

    def changes(self) -> Changes:
        found = {key: _copy_of(value) for key, value in self._changed()}
        return {key: value for key, value in found.items() if value is not _OPAQUE}

    def differences(self, other: "Baseline") -> list[str]:
        """Return the keys of the values that were otherwise in another module of the same form."""
        theirs = {key: copied for key, (_, copied) in other._held.items()}
        return [k for k, (_, ours) in self._held.items() if not _is_same(theirs.get(k), ours)]

    def undo(self, changes: Changes, kept: Collection[str] = ()) -> None:
        """Undo the `changes()`, except in the layers named `kept`."""
        for key in changes:
            if kept and layer_of(key) in kept:
                continue
            store, name = self._place(key)
            held, copied = self._held.get(key, (None, _ABSENT))
            if copied is _ABSENT:
                del store[name]
            elif isinstance(copied, Tensor) or copied is _OPAQUE:
                store[name] = held
                if isinstance(copied, Tensor) and _is_data(held):
                    _overwrite(held, copied)
            else:
                store[name] = _copy_of(copied)
        for attributes, training in self._modes:
            if "training" in attributes:  # TorchScript keeps it elsewhere
                attributes["training"] = training

    def layer(self, key: str) -> nn.Module:
        return self._layers[layer_of(key)]

    def has_place_for(self, key: str) -> bool:
        return f"{key.rpartition(':')[0]}:" in self._stores

    def built(self, drew: bool) -> set[str]:
        """Name the layers that have built a part of themselves since, as lazy ones do.

        A new tensor is such a part if the pass `drew` at random, since all nodes need the same.
        """
        return {
            layer_of(key)
            for key, value in self._changed()
            if _copy_of(value) is _OPAQUE
            or (drew and isinstance(value, Tensor) and self._held.get(key, [None])[0] is None)
        }

    def _place(self, key: str) -> tuple[Any, str]:
        prefix, _, name = key.rpartition(":")
        return self._stores[f"{prefix}:"], name

    def _entries(self) -> Iterator[tuple[str, Any]]:
        for prefix, store in self._stores.items():
            if prefix.startswith(ATTRIBUTE):
                yield from ((prefix + k, v) for k, v in store.items() if k not in _TORCHS_OWN)
            elif prefix.startswith(BUFFER):
                yield from ((prefix + k, v) for k, v in store.items())
            else:
                yield from ((prefix + k, v) for k, v in store.items() if id(v) in self._watched)

    def _changed(self) -> Iterator[tuple[str, Any]]:
        for key, value in self._entries():
            held, copied = self._held.get(key, (_ABSENT, _OPAQUE))
            if not (value is held if copied is _OPAQUE else _is_same(value, copied)):
                yield key, value


def layer_of(key: str) -> str:
    return key.partition(":")[2].rpartition(":")[0]


def name_of(key: str) -> str:
    """Return the name that torch gives an entry, as in a `state_dict`."""
    return f"{layer_of(key)}.{key.rpartition(':')[2]}".lstrip(".")


def median_of(each: Sequence[Changes]) -> Changes:
    """Return the lower median of each number, over the nodes that have changed it."""
    found = {}
    for key in dict.fromkeys(key for changes in each for key in changes):
        values = [changes[key] for changes in each if key in changes]
        middle, first = (len(values) - 1) // 2, values[0]
        if all(_are_alike(value, first) for value in values) and not first.is_complex():
            found[key] = torch.stack(values).sort(dim=0).values[middle]
        elif all(isinstance(value, int | float) for value in values):
            found[key] = sorted(values)[middle]
        else:
            found[key] = first
    return found


def _is_helper(value: Any, layer: nn.Module) -> bool:
    """Whether a layer's attribute is a plain object from the same file, such as a schedule."""
    is_own = type(value).__module__ == type(layer).__module__ and hasattr(value, "__dict__")
    return isinstance(value, SimpleNamespace) or (is_own and not isinstance(value, Enum))


def _is_data(tensor: Tensor) -> bool:
    """Whether it may be written to. One that autograd has computed is replaced instead."""
    return tensor.grad_fn is None and tensor.layout == torch.strided


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    """In place, since several layers may hold one tensor."""
    if _are_alike(tensor, values) and tensor.is_contiguous():
        tensor.data.copy_(values)
    else:
        tensor.data = values.to(tensor.device, copy=True)


def _are_alike(one: Any, other: Any) -> bool:
    tensors = isinstance(one, Tensor) and isinstance(other, Tensor)
    return tensors and (one.shape, one.dtype) == (other.shape, other.dtype)


def _copy_of(value: Any, device: torch.device | None = None, nested: bool = False) -> Any:
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, Tensor):
        if nn.parameter.is_lazy(value) or (nested and isinstance(value, nn.Parameter)):
            return _OPAQUE
        plain = value.layout == torch.strided and not value.is_quantized
        return value.detach().to(device or value.device, copy=True) if plain else _OPAQUE
    if isinstance(value, np.ndarray):
        return value.copy() if value.dtype.kind in "biufc" else _OPAQUE
    if not (isinstance(value, dict) or type(value) in (list, tuple, deque)):
        return _OPAQUE
    members = [_copy_of(each, device, nested=True) for each in _members(value)]
    if any(each is _OPAQUE for each in members):
        return _OPAQUE
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, each in zip(value, members[len(value) :], strict=True):
            copied[key] = each
        return copied
    return deque(members, value.maxlen) if isinstance(value, deque) else type(value)(members)


def _members(container: Any) -> Any:
    return [*container, *container.values()] if isinstance(container, dict) else container


def _is_same(value: Any, copied: Any) -> bool:
    if value is copied:
        return True
    if isinstance(copied, Tensor):
        alike = _are_alike(value, copied) and value.device == copied.device
        return alike and torch.equal(value, copied)
    if type(value) is not type(copied):
        return False
    if isinstance(copied, np.ndarray):
        return np.array_equal(value, copied)
    if isinstance(copied, _SCALARS):
        return bool(value == copied)
    now, was = _members(value), _members(copied)
    return len(now) == len(was) and (all(map(is_, now, was)) or all(map(_is_same, now, was)))
