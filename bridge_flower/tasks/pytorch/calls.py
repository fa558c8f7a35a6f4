"""How a batch goes into a user's module, and what can be read from its output."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from bridge_flower.tasks.pytorch.data.batches import LABEL_KEYS, TorchBatch, mapped

CPU = torch.device("cpu")


class Call:
    """Matches a batch to the arguments of a module's `forward`."""

    def __init__(self, module: nn.Module) -> None:
        self._dtype = input_dtype(module)
        scripted = isinstance(module, torch.jit.ScriptModule)  # its methods have no signature
        every = [] if scripted else [*inspect.signature(module.forward).parameters.values()]
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._names = {p.name for p in named}
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in every)

    def __call__(
        self, module: Callable[..., Any], batch: TorchBatch, device: torch.device = CPU
    ) -> Any:
        place = partial(self._placed, device)
        arguments, label_name = mapped(batch.inputs, place), self.label_name(batch)
        keywords = {label_name: place(batch.labels)} if label_name else {}
        first, needed = arguments[0], [name for name in self._required if name != label_name]
        if len(arguments) == 1 and isinstance(first, dict):
            if first.keys() & self._names or (self._takes_any and not needed):
                fields = {k: v for k, v in first.items() if self._takes_any or k in self._names}
                return module(**fields, **keywords)
            if len(first) == 1 and self._required != ["batch"]:
                arguments = first.values()
            elif batch.label_key:
                first[batch.label_key] = place(batch.labels)
        elif len(arguments) == 1 and isinstance(first, list | tuple) and len(needed) > 1:
            arguments = first
        return module(*arguments, **keywords)

    def label_name(self, batch: TorchBatch) -> str:
        """Return the argument that gets the labels: one that is required, or is meant by a dict."""
        if batch.labels is None:
            return ""
        offered = self._names if batch.label_key else self._required[1:]
        names = [name for name in (batch.label_key, *LABEL_KEYS) if name in offered]
        return names[0] if names else "labels" * (self._takes_any and batch.label_key == "labels")

    def _placed(self, device: torch.device, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.tensor(value)
        if not isinstance(value, torch.Tensor):
            return value
        value = value.to(self._dtype) if value.is_floating_point() else value
        return value.to(device, non_blocking=True)


def input_dtype(module: nn.Module) -> torch.dtype:
    """Return the type in which a module takes numbers: that of its first parameter."""
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)


def logits_in(output: Any) -> torch.Tensor | None:
    """Return a module's predictions, as float32. Torchvision's segmenters call them `out`."""
    found = [output, _field(output, "logits"), _field(output, "out")]
    if isinstance(output, tuple | list):
        found += [each for each in output if getattr(each, "ndim", 0)]
    return next((each.float() for each in found if isinstance(each, torch.Tensor)), None)


def loss_in(output: Any, saw_labels: bool) -> torch.Tensor | None:
    """Return a module's own loss. A bare number counts only if the module had all the batch."""
    found = [_field(output, "loss")]
    if saw_labels:
        members = output if isinstance(output, tuple | list) else [output]
        found += [each for each in members if getattr(each, "ndim", None) == 0]
    return next((each.float() for each in found if isinstance(each, torch.Tensor)), None)


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
