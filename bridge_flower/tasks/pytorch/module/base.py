"""The arrays of a module that no step changes: which need no saving, and how to tell them apart."""

import gc
import hashlib
import inspect
import math
import weakref
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bridge_flower.common.gpu import as_numpy
from bridge_flower.tasks.pytorch.data.batches import leaves
from bridge_flower.tasks.pytorch.module.changes import Baseline, name_of

MOST_SAVED_BYTES = 2**20
"""Frozen parameters up to this size are saved with every run."""

_AT_ONCE = 2**16


def with_base(
    make: Callable[[], nn.Module], make_otherwise: Callable[[], nn.Module]
) -> tuple[nn.Module, dict[str, str]]:
    """Make a module, and return it with the checksum of each array that need not be saved.

    Those are large frozen parameters, and arrays that a `state_dict` leaves out, if they come out
    the same when the module is made anew under other seeds, as pretrained weights do. The user can
    make them again. No two copies are held at once.
    """
    module = make()
    if not (found := _candidates(module)):
        return module, {}
    storages = {name: weakref.ref(tensor.untyped_storage()) for name, tensor in found.items()}
    discarded = weakref.ref(module)
    del module, found
    _free(discarded)
    module = make_otherwise()
    other = {
        name: checksum(tensor)
        for name, tensor in _candidates(module).items()
        # One that both modules hold was not made anew, so it may have been drawn at random.
        if name in storages and storages[name]() is not tensor.untyped_storage()
    }
    discarded = weakref.ref(module)
    del module
    _free(discarded)
    found = _candidates(module := make())
    return module, {name: other[name] for name in other if checksum(found[name]) == other[name]}


def frozen_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in module.named_parameters() if not p.requires_grad}


def fixed_arrays(module: nn.Module) -> dict[str, Tensor]:
    """Return all the numbers that are not trained, from buffers to global variables."""
    others = {name_of(key): _as_tensor(value) for key, value in other_arrays(module).items()}
    return frozen_parameters(module) | {n: t for n, t in others.items() if t is not None}


def other_arrays(module: nn.Module) -> dict[str, Any]:
    """Return those that are no parameters, by their keys among `Changes`."""
    found = Baseline(with_globals(module), ()).arrays()
    return {key: value for key, value in found.items() if _as_tensor(value) is not None}


def with_globals(module: nn.Module) -> dict[str, nn.Module]:
    """Return a module's layers, and a further one for the arrays that their `forward` names."""
    layers, holder = dict(module.named_modules()), nn.Module()
    for forward in dict.fromkeys(vars(type(layer)).get("forward") for layer in layers.values()):
        named = inspect.getclosurevars(forward) if inspect.isfunction(forward) else None
        for name, value in {**named.globals, **named.nonlocals}.items() if named else ():
            if isinstance(value, nn.Module) and value not in layers.values():
                vars(holder).update({f"{name}.{k}": t for k, t in value.state_dict().items()})
            elif isinstance(value, Tensor):
                vars(holder)[name] = value
            elif isinstance(value, np.ndarray) and value.dtype.kind in "if" and value.flags.carray:
                vars(holder)[name] = torch.from_numpy(value)  # loading writes through it
    return layers | {"(global)": holder}


def checksum(tensor: Tensor) -> str:
    return hashlib.sha256(
        tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    ).hexdigest()[:16]


def digest_of(arrays: Mapping[str, Tensor]) -> str:
    """Return a digest that rounding errors leave alone, since processors draw and round apart."""
    found = sorted((name, tuple(t.shape), _sketch(t)) for name, t in arrays.items())
    return hashlib.sha256(repr(found).encode()).hexdigest()[:16] if found else ""


def _sketch(tensor: Tensor) -> tuple[int, int]:
    """Return a tensor's norm and its component in one fixed direction, to four digits."""
    tensor = tensor.detach().cpu()
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    direction = _scattered(min(len(values), _AT_ONCE))
    chunks, squares, along = torch.split(values, _AT_ONCE), 0.0, 0.0
    for weight, chunk in zip(_scattered(len(chunks)).tolist(), chunks, strict=True):
        finite = chunk.double().nan_to_num(0, 1, -1).clamp(-1e100, 1e100)
        squares += float(finite @ finite)
        along += (1 + weight) * float(finite @ direction[: len(finite)])
    if not squares:
        return 0, 0
    return round(5e3 * math.log(squares)) + 1, round(1e4 * along / math.sqrt(squares))


def _scattered(count: int) -> Tensor:
    """Return numbers between −½ and ½ that follow no pattern of a model's."""
    return (torch.arange(1, count + 1) ** 3 * 7919 % 65537).double() / 65537 - 0.5


def _candidates(module: nn.Module) -> dict[str, Tensor]:
    frozen, listed = frozen_parameters(module), module.state_dict().keys()
    unlisted = {name: t for name, t in fixed_arrays(module).items() if name not in listed}
    is_large = sum(p.nbytes for p in frozen.values()) > MOST_SAVED_BYTES
    return unlisted | (frozen if is_large else {})


def _as_tensor(value: Any) -> Tensor | None:
    """Return None for a list that is empty, or holds more than numbers."""
    if isinstance(value, Tensor):
        return value
    parts = leaves(value)
    if not parts or not all(isinstance(p, Tensor | np.ndarray | np.number | Real) for p in parts):
        return None
    return torch.from_numpy(np.concatenate([as_numpy(part).ravel() for part in parts]))


def _free(discarded: Callable[[], object]) -> None:
    if discarded() is not None:  # it refers to itself
        gc.collect()
