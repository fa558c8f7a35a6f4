"""The parts of a user's module that training must leave alone, and that need not be saved."""

import gc
import hashlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

MOST_SAVED_BYTES = 2**20
"""Frozen parameters up to this size are saved with every run."""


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


def with_base(make: Callable[[int], nn.Module], seed: int) -> tuple[nn.Module, dict[str, str]]:
    """Make a module, and return it with the checksum of each parameter of its base.

    The base is a large frozen part that `make` gives under any seed, as it does with pretrained
    weights. The user can make that again, so it is not saved. No two copies are held at once.
    """
    module = make(seed)
    if sum(p.nbytes for p in module.parameters() if not p.requires_grad) <= MOST_SAVED_BYTES:
        return module, {}
    discarded = weakref.ref(module)
    del module
    _free(discarded)
    module = make(seed + 1)
    other, discarded = _frozen_checksums(module), weakref.ref(module)
    del module
    _free(discarded)
    module = make(seed)
    return module, dict(pair for pair in _frozen_checksums(module).items() if pair in other.items())


def digest_of(module: nn.Module) -> str:
    found = sorted(_frozen_checksums(module).items())
    return hashlib.sha256(repr(found).encode()).hexdigest()[:16] if found else ""


def checksum(tensor: torch.Tensor) -> str:
    return hashlib.sha256(
        tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data
    ).hexdigest()[:16]


def _free(discarded: Callable[[], object]) -> None:
    if discarded() is not None:  # it refers to itself
        gc.collect()


def _frozen_checksums(module: nn.Module) -> dict[str, str]:
    return {name: checksum(p) for name, p in module.named_parameters() if not p.requires_grad}


def _is_pretrained(norm: Any) -> bool:
    return bool(norm.running_mean.any() or (norm.running_var != 1).any())
