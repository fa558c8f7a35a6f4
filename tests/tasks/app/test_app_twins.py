"""An app is attacked and defended alike, however its framework stores the weights."""

import numpy as np
import pytest
from hosts import trained
from small_apps import small_app

from bridge_flower.defences.robust import RECORD

MLP = """
ROUNDS = 4


def stored(model):
    '''From the order and the axes of torch.'''
    return ArrayRecord([np.array(model[k].T if {transposed} else model[k]) for k in {order}])


def plain(record):
    arrays = record.to_numpy_ndarrays()
    return [arrays[k].T if {transposed} else arrays[k] for k in {order}]


def samples(node):
    draw, y = np.random.default_rng(node), (np.arange(12) % 2 + node) % 3
    return draw.normal(size=(12, 6)) + 2 * np.eye(6)[y], y


def forward(model, x):
    hidden = np.tanh(x @ model[0].T + model[1])
    logits = hidden @ model[2].T + model[3]
    return hidden, np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def first(grid):
    draw = np.random.default_rng(0)
    return stored([draw.normal(size=shape) / 3 for shape in [(5, 6), 5, (3, 5), 3]])


def train(message, node, state):
    model, (x, y) = plain(message.content["arrays"]), samples(node)
    hidden, chances = forward(model, x)
    outer = (chances - np.eye(3)[y]) / len(y)
    inner = outer @ model[2] * (1 - hidden**2)
    slopes = inner.T @ x, inner.sum(0), outer.T @ hidden, outer.sum(0)
    return dict(arrays=stored([w - g for w, g in zip(model, slopes)]), metrics=counted())


def evaluate(message, node, state):
    return dict(metrics=counted(accuracy=0.0))


def trusted(arrays):
    '''Its samples lack class 2.'''
    x, y = samples(9)
    return float(-np.log(forward(plain(arrays), x)[1][range(12), y]).mean())
"""
TORCH, KERAS, FLAX = (False, [0, 1, 2, 3]), (True, [0, 1, 2, 3]), (True, [1, 0, 3, 2])


def result(transposed, order, keys):
    """Return the server's last model as torch has it, and its record of the clients."""
    app = small_app(MLP.format(transposed=transposed, order=order))
    usual = {"app": app, "topology": "server", "nodes": 7, "b": 1, "byzantine": 1}
    plan, host = trained(usual | keys)
    arrays = plan.task.app.layout.parts.split((server := host.states[7])["w"])
    model = np.concatenate([arrays[k].T if transposed else arrays[k] for k in order], axis=None)
    return model, server.get(RECORD, 0)


@pytest.mark.parametrize(
    "keys",
    [
        *({"algorithm": "dgd", "attack": each} for each in ("sidestep", "erase", "ascent-first")),
        *({"algorithm": "robust", "attack": each} for each in ("rotate", "ascent-last")),
        {"algorithm": "robust", "attack": "rotate", "trusted": "small:trusted"},
    ],
    ids=str,
)
def test_a_transposed_app_ends_as_its_twin_does(keys):
    expected = result(*TORCH, keys)
    for twin in (KERAS, FLAX):
        for found, wanted in zip(result(*twin, keys), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-6)
