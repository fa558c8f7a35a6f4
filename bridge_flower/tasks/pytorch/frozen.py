"""The layers of a user's module that training must leave in evaluation mode."""

from collections.abc import Iterator
from typing import Any

from torch import nn


def is_norm(layer: nn.Module) -> bool:
    """Say whether a layer keeps running statistics."""
    return bool(getattr(layer, "track_running_stats", False))


def frozen_layers(layer: nn.Module, parent_trains: bool = False) -> Iterator[nn.Module]:
    """Find the layers that stay in evaluation mode, in a module that is as the user made it.

    That mode alone does not freeze a layer, since pretrained models come in it as a whole.
    """
    trained = [parameter.requires_grad for parameter in layer.parameters()]
    singled_out, fixed = parent_trains and not layer.training, bool(trained) and not any(trained)
    if is_norm(layer):
        frozen = singled_out or (fixed and (not layer.training or _is_pretrained(layer)))
    else:
        frozen = not layer.training and (fixed or (singled_out and not trained))
    if frozen:
        yield layer
        return
    for child in layer.children():
        yield from frozen_layers(child, layer.training)


def _is_pretrained(norm: Any) -> bool:
    return bool(norm.running_mean.any() or (norm.running_var != 1).any())
