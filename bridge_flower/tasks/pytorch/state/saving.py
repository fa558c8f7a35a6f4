"""What a module needs beside its trained parameters, as the arrays of a file, and the way back."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from bridge_flower.common import ConfigError, State, Vector
from bridge_flower.common.gpu import as_numpy
from bridge_flower.tasks.pytorch.data.batches import is_array, leaves
from bridge_flower.tasks.pytorch.data.stream import batch_of
from bridge_flower.tasks.pytorch.loss.losses import tensors_in
from bridge_flower.tasks.pytorch.module.base import checksum, frozen_parameters, other_arrays
from bridge_flower.tasks.pytorch.module.changes import ATTRIBUTE, PARAMETER, Changes, name_of
from bridge_flower.tasks.pytorch.module.model import LOSS, TorchModel
from bridge_flower.tasks.pytorch.state.node_state import entries_of, measuring
from bridge_flower.tasks.pytorch.state.packing import packed, unpacked

UNLISTED = "(unlisted).layout", "(unlisted).tensors"
"""The two arrays that hold what a `state_dict` of real numbers cannot, such as attributes."""


def untrained(model: TorchModel, w: Vector, changes: Changes) -> dict[str, Any]:
    """Return the rest of a node's module, but for its base."""
    frozen = frozen_parameters(model.module)
    base = {id(frozen[name]) for name in model.base.keys() & frozen.keys()}
    listed = {name for name, t in model.module.state_dict().items() if _is_real(t)}
    with model.running(w, 0, changes):
        arrays = {
            name: as_numpy(t.clone(memory_format=torch.contiguous_format))
            for name, t in model.module.state_dict(keep_vars=True).items()
            if name in listed and _is_real(t) and not t.requires_grad and id(t) not in base
        }
    first = {k: v for k, v in other_arrays(model.module).items() if name_of(k) not in model.base}
    unlisted = {
        key: value
        for key, value in (first | _needed(model, w, changes)).items()
        if name_of(key) not in arrays and not name_of(key).startswith(LOSS)
    }
    if not unlisted and all(name_of(key) in arrays for key in model.first_step.changes):
        return arrays
    return arrays | dict(zip(UNLISTED, packed(unlisted, w), strict=True))


def split(saved: Mapping[str, Any]) -> tuple[dict[str, Tensor], Changes]:
    """Return the entries of a `state_dict`, and the others, from the arrays of `untrained`."""
    entries = {name: torch.tensor(value) for name, value in saved.items() if name not in UNLISTED}
    layout, tensors = map(saved.get, UNLISTED)
    return entries, {} if layout is None or tensors is None else unpacked(layout, tensors)


def saved_base(model: TorchModel) -> dict[str, str]:
    """Return the checksums of the parameters that are not saved."""
    frozen = frozen_parameters(model.module)
    return {name: found for name, found in model.base.items() if name in frozen}


def state_of(model: TorchModel, saved: Mapping[str, Any], base: Mapping[str, str]) -> State:
    """Return the entries of a node whose module is a saved one.

    Running statistics that the file lacks are left to be measured.

    Raises:
        ConfigError: If the saved module had other frozen parameters. The text has no subject.
    """
    (entries, changes), trained = split(saved), model.first_step.changes
    frozen, first = frozen_parameters(model.module), model.baseline.arrays()
    other = [name for name in base.keys() & frozen.keys() if checksum(frozen[name]) != base[name]]
    for name in entries.keys() & frozen.keys():
        now, was = frozen[name].detach().cpu().double(), entries[name].double()
        same = now.shape == was.shape and torch.allclose(now, was, atol=1e-6, equal_nan=True)
        other += [name] * (not same and model.keys.get(name) not in trained)
    if other:
        raise ConfigError(f"has other values for {min(other)}, which is frozen")
    for name, key in model.keys.items():
        if (
            name in entries
            and isinstance(first[key], Tensor)
            and (key in trained or not key.startswith(PARAMETER))
        ):
            changes[key] = entries[name].to(first[key].dtype)
    changes = {key: value for key, value in changes.items() if model.baseline.has_place_for(key)}
    with model.running(model.initial(), 0, changes) as effects:
        pass  # it leaves those that are changes indeed
    lacks = not any(map(model.is_statistic, changes))
    return entries_of(effects.changes, model.initial()) | measuring(lacks)


def _is_real(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.is_complex() or value.is_quantized)
    )


def _needed(model: TorchModel, w: Vector, changes: Changes) -> Changes:
    """Leave out attributes with arrays if the module can do without: they may hold samples."""
    doubtful = {
        key
        for key, value in changes.items()
        if key.startswith(ATTRIBUTE) and any(map(is_array, leaves(value)))
    }
    if not doubtful or any(name.endswith("_extra_state") for name in model.module.state_dict()):
        return changes
    batch = batch_of(model.data.train, model.trial_rows, 0)

    def outputs(changes: Changes) -> list[Tensor]:
        with model.running(w, 0, changes), torch.no_grad():
            return tensors_in(model.call(model.module.eval(), batch))

    with suppress(Exception):  # a pass that computes with one of them fails on a text
        spoilt = outputs(changes | dict.fromkeys(doubtful, "unread"))
        if all(torch.equal(*pair) for pair in zip(outputs(changes), spoilt, strict=True)):
            return {key: value for key, value in changes.items() if key not in doubtful}
    return changes
