"""A module's copy to train, and the way from it back to a vector."""

import copy

import torch
from torch import nn

from bridge_flower.common import Vector


def copy_to_train(module: nn.Module) -> nn.Module:
    """Frozen parameters are shared, since a base may fill most of the memory."""
    return copy.deepcopy(module, {id(p): p for p in module.parameters() if not p.requires_grad})


def vector_of(module: nn.Module) -> Vector:
    trained = [p.detach().flatten().float() for p in module.parameters() if p.requires_grad]
    return torch.cat(trained).numpy(force=True)
