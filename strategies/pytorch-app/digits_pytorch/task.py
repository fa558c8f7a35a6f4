"""A small network with BatchNorm, on scikit-learn's digits."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn

Data = tuple[torch.Tensor, torch.Tensor]


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 6 * 6, 10),
    )


@cache
def digits(test: bool, part: int = 0, parts: int = 1) -> Data:
    """Return one node's share of the 1,400 training images, or of the 397 for testing."""
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    rows = (order[1400:] if test else order[:1400])[part::parts]
    return x[rows].float().view(-1, 1, 8, 8) / 16, y[rows]


def fit(net: nn.Module, data: Data) -> None:
    optimiser = torch.optim.SGD(net.parameters(), lr=0.05)
    net.train()
    for _ in range(2):
        for x, y in zip(data[0].split(35), data[1].split(35), strict=True):
            optimiser.zero_grad()
            nn.functional.cross_entropy(net(x), y).backward()
            optimiser.step()


@torch.no_grad()
def accuracy(net: nn.Module, data: Data) -> float:
    return (net.eval()(data[0]).argmax(dim=1) == data[1]).float().mean().item()
