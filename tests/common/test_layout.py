"""One reading of a model's shapes, whichever way round its weights are stored."""

import numpy as np
import pytest

from bridge_flower.common.layout import Layout
from bridge_flower.rules import Robust

TORCH = [(12, 20), (12,), (12, 12), (12,), (3, 12), (3,)]
KERAS = [shape[::-1] for shape in TORCH]


@pytest.mark.parametrize(
    ("shapes", "outputs"),
    [
        (TORCH, [12, 12, 3]),
        (KERAS, [12, 12, 3]),
        ([(3, 3, 1, 8), (8,), (72, 10), (10,)], [8, 10]),
        # An embedding before a LayerNorm looks like a Keras layer, but the others outvote it.
        ([(50, 8), (8,), (8,), (4, 8), (4,), (2, 4), (2,)], [50, 4, 2]),
        ([(5, 0), (0,), (4, 6)], [4]),
        # Sorted keys put the biases first, as in Flax's CNN.
        (
            [(6,), (5, 5, 1, 6), (16,), (5, 5, 6, 16), (84,), (256, 84), (10,), (84, 10)],
            [6, 16, 84, 10],
        ),
        ([(3,), (20, 3)], [3]),
        ([(12,), (12, 20), (3,), (3, 12)], [12, 3]),
        # A norm of the inputs is no bias.
        ([(20,), (20,), (12, 20), (12,), (3, 12)], [20, 12, 3]),
        # Without biases, each layer's outputs are the next one's inputs.
        ([(20, 12), (12, 12), (12, 3)], [12, 12, 3]),
        ([(12, 20), (12, 12), (3, 12)], [12, 12, 3]),
        ([(20, 12), (12,), (12, 3)], [12, 3]),
        ([(2, 8), (8, 2), (2, 16), (16, 2)], [2, 8, 2, 16]),
    ],
)
def test_the_biases_tell_which_axis_counts_the_outputs(shapes, outputs):
    assert [layer[0].outputs for layer in Layout.of(shapes).layers] == outputs


def test_a_square_weight_is_stored_as_the_others_are():
    assert [Layout.of(shapes).parts[2].outputs_last for shapes in (TORCH, KERAS)] == [False, True]


def test_statistics_are_found_by_name():
    shapes = {"a.weight": (2, 3), "empty": (0,), "b.running_var": (2,), "b.bias": (2,)}
    assert Layout.named(shapes).statistics == [slice(6, 8)]


def test_robust_gives_a_keras_model_what_it_gives_the_torch_one():
    rng = np.random.default_rng(0)
    models = [[rng.normal(size=shape) for shape in TORCH] for _ in range(9)]
    models[0][0][:, 3] += 2  # one input's column, as a trigger would have it
    found = Robust(1).aggregate([[array.T.copy() for array in model] for model in models])
    for keras, torch in zip(found, Robust(1).aggregate(models), strict=True):
        np.testing.assert_allclose(keras.T, torch, atol=1e-9)
