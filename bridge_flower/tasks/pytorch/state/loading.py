"""A saved model, back in a torch module."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from bridge_flower.common import ConfigError, Vector
from bridge_flower.common.layout import Layout
from bridge_flower.tasks.pytorch.calls import input_dtype
from bridge_flower.tasks.pytorch.module.base import checksum, with_globals
from bridge_flower.tasks.pytorch.module.changes import Baseline, name_of
from bridge_flower.tasks.pytorch.state.saving import split


class Rescale(nn.Module):
    """(x − shift) × factor, after clipping x to `low` and `high` if they are set."""

    def __init__(self, shift: Vector, factor: Vector) -> None:
        super().__init__()
        self.shift, self.factor = (
            nn.Parameter(torch.tensor(values, dtype=torch.float32), requires_grad=False)
            for values in (shift, factor)
        )
        self.low: torch.Tensor | None
        self.high: torch.Tensor | None
        self.register_buffer("low", None)
        self.register_buffer("high", None)
        self.gives: torch.dtype | None = None
        """The type of the result, if the next layer needs another than float32."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.low is not None:
            x = x.clamp(self.low, self.high)
        return ((x - self.shift) * self.factor).to(dtype=self.gives)


class Impute(Rescale):
    """As `Rescale`, after putting the training mean in the place of each NaN."""

    def __init__(self, means: Vector, shift: Vector, factor: Vector) -> None:
        super().__init__(shift, factor)
        self.means = nn.Parameter(torch.tensor(means, dtype=torch.float32), requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(torch.where(x.isnan(), self.means, x))


def fill(
    module: nn.Module,
    w: Vector,
    layout: Mapping[str, list[int]] | None,
    untrained: Mapping[str, Any],
    base: Mapping[str, str],
) -> None:
    """Set a module's state, or leave it as it is. With no layout, go by its parameters' order.

    `base` has the checksums of the frozen parameters that the module must hold already.
    """
    state = {k: v for k, v in module.state_dict(keep_vars=True).items() if torch.is_tensor(v)}
    if layout is None:
        layout = {n: list(p.shape) for n, p in module.named_parameters() if p.requires_grad}
    parts = Layout.of(layout.values())
    if parts.size != w.size:
        raise ConfigError(f"The run's model has {w.size:,} parameters; the module, {parts.size:,}.")
    saved = dict(zip(layout, parts.split(torch.tensor(w)), strict=True))
    for name in layout.keys() & state.keys():
        if state[name].is_complex():  # an app's vector holds it as pairs
            saved[name] = torch.complex(*saved[name].unbind(-1))
    entries, unlisted = split(untrained)
    # Training may change a buffer's shape, as it does in the observers of quantisation.
    buffers = {name for name, _ in module.named_buffers(remove_duplicate=False)} & entries.keys()
    saved |= entries
    for name, value in saved.items():
        if name not in state or not (name in buffers or _fits(state[name], value)):
            raise ConfigError(f"The module lacks the run's {name}, of shape {list(value.shape)}.")
    for name, expected in base.items():
        if name not in state or checksum(state[name]) != expected:
            raise ConfigError(
                f"The module's {name} is not the one that the run trained with. A run does not "
                "save a large frozen base, so make the module as the task does, with the same "
                "pretrained weights in the same dtype."
            )
    names = state.keys() & {*saved, *base, *map(name_of, unlisted)}
    filled = {id(state[name]) for name in names}  # tied weights have several names
    dense = {name: tensor for name, tensor in state.items() if tensor.layout == torch.strided}
    if unfilled := [name for name, tensor in dense.items() if id(tensor) not in filled]:
        raise ConfigError(
            f"The run saved no {unfilled[0]}. Use the task's own module and, after a run on real "
            "devices, a device's own folder."
        )
    baseline = Baseline(with_globals(module), ())
    if lacking := [key for key in unlisted if not baseline.has_place_for(key)]:
        raise ConfigError(f"The module lacks the run's {name_of(lacking[0])}.")
    for name in buffers:
        if not _fits(state[name], saved[name]):
            state[name].data = state[name].new_empty(saved[name].shape)
    baseline.apply(unlisted)
    whole = module.state_dict()  # with the layers' versions, or they would take it for an old one
    whole.update(saved)
    module.load_state_dict(whole, strict=False)


def _fits(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    return nn.parameter.is_lazy(tensor) or tensor.shape == values.shape


def by_position(module: nn.Module, entries: Mapping[str, Any]) -> dict[str, Any]:
    """Name arrays that a `NumPyClient` has numbered, in the order of the module's `state_dict`."""
    names = {str(number): name for number, name in enumerate(module.state_dict())}
    return {names.get(key, key): value for key, value in entries.items()}


def unscaled(module: nn.Module, scaling: Mapping[str, Vector]) -> nn.Module:
    if not scaling:
        return module
    shift, factor = scaling.get("x.mean", np.zeros(1)), 1 / scaling.get("x.scale", np.ones(1))
    means = scaling.get("x.fill")
    first = Rescale(shift, factor) if means is None else Impute(means, shift, factor)
    if "x.low" in scaling:
        first.low, first.high = (
            torch.tensor(scaling[name], dtype=torch.float32) for name in ("x.low", "x.high")
        )
    first.gives = None if (dtype := input_dtype(module)) == torch.float32 else dtype
    layers = [first, module]
    if "y.mean" in scaling:
        layers.append(Rescale(-scaling["y.mean"] / scaling["y.scale"], scaling["y.scale"]))
    return nn.Sequential(*layers)
