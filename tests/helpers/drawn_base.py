"""A task whose frozen base depends on the process that makes it, as one drawn at import does."""

import torch
from own_tasks import normal, points

from bridge_flower import TorchTask

seed = 0


def module():
    base = torch.nn.Linear(4, 8, bias=False).requires_grad_(False)
    base.weight.copy_(normal(8, 4, seed=seed))
    return torch.nn.Sequential(base, torch.nn.Linear(8, 3))


task = TorchTask(module, data=points)
