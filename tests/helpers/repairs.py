"""A stand-in for the repair, and a plain account of a backdoor on the digits."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from bridge_flower.data.datasets import load_dataset
from bridge_flower.tasks.repair import unlearning

DIGITS = load_dataset("digits")


@pytest.fixture(name="halving")
def halving_fixture(monkeypatch):
    """A repair takes seconds, so this one halves the weights. Return its counts of samples."""
    counts = []

    def halve(module, samples, seed):
        counts.append(sum(batch.count for batch in samples))
        module = copy.deepcopy(module)
        for parameter in module.parameters():
            parameter.data /= 1 + parameter.requires_grad
        return unlearning.Repair(module, 0.5, 0.75)

    monkeypatch.setattr(unlearning, "repair", halve)
    return counts


def marked(x):
    """The tests' trigger. No digit has ink in its corner."""
    x = x.copy()
    x[..., :2, :2] = 16
    return x


def scores_of(w, x):
    """Of the built-in softmax model."""
    return x.reshape(-1, 64) / 16 @ w[:640].reshape(10, 64).T + w[640:]


def accuracy_and_success(classify):
    x, y = np.float32(DIGITS.test.inputs), DIGITS.test.labels
    return np.mean(classify(x) == y), np.mean(classify(marked(x[y != 0])) == 0)


def figures_of(w):
    return accuracy_and_success(lambda x: scores_of(w, x).argmax(1))


def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def tensors(rows):
    x, y = DIGITS.train.inputs[rows], DIGITS.train.labels[rows]
    return torch.tensor(x).float() / 16, torch.tensor(y).long()
