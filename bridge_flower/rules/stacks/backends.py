"""The choice between the compiled kernels, for NumPy arrays, and torch, for tensors."""

from collections.abc import Iterable, Sequence
from functools import cache

from bridge_flower.common import Vector
from bridge_flower.common.gpu import is_tensor
from bridge_flower.rules.stacks.stack import Stack


def stack_of(vectors: Iterable[Sequence[Vector]], *, unchecked: bool = False) -> Stack:
    """Stack vectors that are all arrays or all tensors. `Stack.of` explains `unchecked`."""
    vectors = list(vectors)
    tensors = bool(vectors and vectors[0]) and is_tensor(vectors[0][0])
    return _backend(tensors).of(vectors, unchecked=unchecked)


def is_finite(layer: Vector) -> bool:
    return _backend(is_tensor(layer)).is_finite(layer)


@cache
def _backend(tensors: bool) -> type[Stack]:
    """Import numba or torch at first use, so that importing a rule loads neither."""
    if tensors:
        from bridge_flower.rules.stacks.tensor_stack import TensorStack

        return TensorStack
    from bridge_flower.rules.stacks.array_stack import ArrayStack

    return ArrayStack
