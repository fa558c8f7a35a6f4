"""The layers that stay in evaluation mode while the rest of a user's module trains.

They are the frozen ones, and BatchNorm on a batch of one sample, which has no variance, and which
torch refuses.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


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


class LoneSamples:
    """Lets a module's BatchNorm layers take one value for each channel.

    A layer then uses its running statistics. One that keeps none sees the value twice.
    """

    def __init__(self) -> None:
        self.seen = False
        self._is_lone = False

    @classmethod
    def on(cls, module: nn.Module) -> list["LoneSamples"]:
        """Return the hook of each BatchNorm layer, and give one to any that has none."""
        return [cls._of(layer) for layer in module.modules() if isinstance(layer, _BatchNorm)]

    @classmethod
    def _of(cls, layer: nn.Module) -> "LoneSamples":
        for hook in layer._forward_hooks.values():
            if isinstance(found := getattr(hook, "__self__", None), cls):
                return found
        layer.register_forward_pre_hook((new := cls())._before)
        layer.register_forward_hook(new._after)
        return new

    def _before(self, layer: Any, inputs: tuple[Any, ...]) -> Any:
        x, keeps_none = inputs[0], layer.running_mean is None
        self._is_lone = (layer.training or keeps_none) and x.numel() == x.shape[1]
        if not self._is_lone:
            return None
        self.seen, layer.training = True, False
        return torch.cat([x, x]) if keeps_none else None

    def _after(self, layer: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
        layer.training |= self._is_lone
        return output[:1] if self._is_lone else output
