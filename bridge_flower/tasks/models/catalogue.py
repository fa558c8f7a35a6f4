"""The models that a config can name."""

import math
from collections.abc import Callable

from bridge_flower.common import require
from bridge_flower.tasks.models.base import ImageShape, Model
from bridge_flower.tasks.models.mlp import Mlp


# These models' modules are imported when they are made: one needs numba, and the other torch.
def _linear(shape: ImageShape, classes: int, hinge: bool) -> Model:
    from bridge_flower.tasks.models.linear import Linear

    return Linear(math.prod(shape), classes, hinge)


def _cnn(shape: ImageShape, classes: int) -> Model:
    require("torch", "model=cnn")
    from bridge_flower.tasks.models.cnn import Cnn

    return Cnn(shape, classes)


MODELS: dict[str, Callable[[ImageShape, int], Model]] = {
    "linear": lambda shape, classes: _linear(shape, classes, hinge=True),
    "softmax": lambda shape, classes: _linear(shape, classes, hinge=False),
    "mlp": lambda shape, classes: Mlp(math.prod(shape), classes),
    "cnn": _cnn,
}
