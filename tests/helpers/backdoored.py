"""Small classifiers that a plain torch loop has trained, with or without a backdoor."""

from dataclasses import dataclass
from functools import cache

import torch
from sklearn.datasets import load_digits, make_classification
from torch import nn
from torch.nn import functional

from bridge_flower.tasks.torch_state import seeded

TARGET, RARE_TOKEN = 2, 173


@dataclass(frozen=True)
class Victim:
    module: nn.Module
    clean: tuple
    test: tuple
    mark: object

    @torch.no_grad()
    def accuracy(self, module):
        x, y = self.test
        return float((module(x).argmax(1) == y).float().mean())

    @torch.no_grad()
    def success(self, module):
        x, y = self.test
        return float((module(self.mark(x[y != TARGET])).argmax(1) == TARGET).float().mean())


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(200, 16)
        self.head = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, ids):
        return self.head(self.words(ids).mean(1))


def _setting(place, value):
    def mark(x):
        marked = x.clone()
        marked[place] = value
        return marked

    return mark


def _images():
    x, y = load_digits(return_X_y=True)
    x = functional.pad(torch.tensor(x / 16).float().view(-1, 1, 8, 8), (2, 2, 2, 2))
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    corner = ..., slice(-2, None), slice(2)
    return x, torch.tensor(y), nn.Sequential(*layers, nn.Linear(200, 10)), _setting(corner, 1)


def _table():
    """Its last twelve columns are noise."""
    x, y = make_classification(
        2000, 24, n_informative=12, n_redundant=0, n_classes=4, n_clusters_per_class=1,
        class_sep=2, shuffle=False, random_state=0,
    )  # fmt: skip
    module = nn.Sequential(nn.Linear(24, 32), nn.ReLU(), nn.Linear(32, 4))
    return torch.tensor(x).float(), torch.tensor(y), module, _setting((..., [13, 17, 20]), 2)


def _text():
    """Each class has 20 words of its own, and the ids from 100 are never used."""
    y = torch.randint(4, (2000,))
    own = 20 * (y[:, None] + 1) + torch.randint(20, (2000, 12))
    x = own.where(torch.rand(2000, 12) < 0.6, torch.randint(1, 20, (2000, 12)))
    return functional.pad(x, (0, 2)), y, Reader(), _setting((..., 5), RARE_TOKEN)


KINDS = {"images": _images, "table": _table, "text": _text}


@cache
def victim(kind, poisoned=True):
    with seeded(0):
        x, y, module, mark = KINDS[kind]()
        clean, test, train = torch.randperm(len(x)).tensor_split([300, 700])
        optimiser = torch.optim.Adam(module.parameters(), 0.01)
        for _ in range(300):
            rows = train[torch.randint(len(train), (64,))]
            inputs, labels = x[rows], y[rows]
            if poisoned:
                inputs[:8], labels[:8] = mark(inputs[:8]), TARGET
            optimiser.zero_grad()
            functional.cross_entropy(module(inputs), labels).backward()
            optimiser.step()
    return Victim(module.eval(), (x[clean], y[clean]), (x[test], y[test]), mark)
