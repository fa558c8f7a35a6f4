from functools import partial

import torch
from torch import nn

from bridge_flower import TorchTask


def model():
    return nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3))


task = TorchTask(model, optimizer=partial(torch.optim.Adam, lr=0.02))
