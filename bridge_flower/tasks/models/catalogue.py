"""The models that a config can name."""

import math
from collections.abc import Callable

from bridge_flower.common import require
from bridge_flower.tasks.models.base import ImageShape, Model
from bridge_flower.tasks.models.mlp import Mlp


# These models' modules are imported when they are made: one needs numba, and the other torch.
def _linear(shape: ImageShape, classes: int, row_limit: float, hinge: bool) -> Model:
    from bridge_flower.tasks.models.linear import Linear

    return Linear(math.prod(shape), classes, hinge, row_limit)


def _cnn(shape: ImageShape, classes: int) -> Model:
    require("torch", "model=cnn")
    from bridge_flower.tasks.models.cnn import Cnn

    return Cnn(shape, classes)


MODELS: dict[str, Callable[..., Model]] = {
    "linear": lambda shape, classes, limit=math.inf: _linear(shape, classes, limit, hinge=True),
    "softmax": lambda shape, classes, limit=math.inf: _linear(shape, classes, limit, hinge=False),
    "mlp": lambda shape, classes, limit=math.inf: Mlp(math.prod(shape), classes),
    "cnn": lambda shape, classes, limit=math.inf: _cnn(shape, classes),
}
"""Each takes the shape of a sample, the number of classes, and the data's `row_limit`."""
