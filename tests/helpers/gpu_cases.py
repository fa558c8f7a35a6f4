"""What must hold on a GPU, whether it is real or pretended."""

import numpy as np
import oracles
import pytest
import torch
from rival_cases import KINDS, cases
from rule_cases import RULES, apply, corrupt, near_consensus, spread, tied

from bridge_flower.common.gpu import download

EVERY_KIND = {kind.__name__: kind for kind in RULES} | KINDS
SMALL = {"nodes": 8, "topology": "complete", "b": 1, "byzantine": 1, "rounds": 2, "eval-every": 2}
SMALL |= {"algorithm": "bridge-t"}
ON_ARRAYS_ONLY = {"byrdie", "kuwaranancharoen"}


def assert_agrees(rule, form, rows, device="cpu"):
    tensors = torch.tensor(rows).to(device)
    result = apply(rule, form, tensors[0], tensors[1:])
    assert (result.dtype, result.device) == (tensors.dtype, tensors.device)
    own, rows = rows[0], rows[1:]
    expected = oracles.screen(rule, own, rows) if form == "node" else oracles.aggregate(rule, rows)
    tolerance = 32 * np.finfo(own.dtype).eps
    np.testing.assert_allclose(download(result), expected, tolerance, tolerance, err_msg=repr(rule))


def assert_agrees_everywhere(kind, form, dtype, device):
    for rule, shape, rng in cases(kind, form, (0, 2)):
        for draw in (spread, near_consensus):
            assert_agrees(rule, form, draw(rng, shape).astype(dtype), device)
        assert_agrees(rule, form, tied(rng, (shape[0], 1)).astype(dtype), device)


def assert_withstands(kind, form, dtype, device):
    for rule, shape, rng in cases(kind, form, (1, 2, 5), lambda b: 2 * b + 3):
        rows = spread(rng, shape).astype(dtype)
        corrupt(rows[1:], rule.b, rng)
        assert_agrees(rule, form, rows, device)


def models_on(device):
    rng = np.random.default_rng(0)
    for index in range(13):
        weight = torch.tensor(spread(rng, (30, 20))).to(device, torch.bfloat16)
        bias = torch.tensor(spread(rng, 300) + (np.nan if index == 4 else 0)).float().to(device)
        steps = torch.full((200,), index).to(device)
        yield {"weight": weight, "bias": bias, "steps": steps, "tied": weight}


def assert_close(result, expected):
    assert result.summary["loss"] == pytest.approx(expected.summary["loss"], rel=1e-3)
    for key in ("bytes_sent", "dropped", "missing"):
        assert result.summary[key] == expected.summary[key]
    assert result.models.keys() == expected.models.keys()
    for node, w in expected.models.items():
        np.testing.assert_allclose(result.models[node], w, atol=2e-4, strict=True)


MODULE = """
import torch
from torch import nn

from bridge_flower import TorchTask

WEIGHTS = torch.linspace(0.2, 2, 10)

def model():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 10))

def by_class(scores, labels):
    return nn.functional.cross_entropy(scores, labels, weight=WEIGHTS)

weighted = TorchTask(model, by_class)
weighted_by_module = TorchTask(model, nn.CrossEntropyLoss(WEIGHTS))
"""
