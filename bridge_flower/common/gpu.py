"""On a GPU, a vector is a torch tensor. These let one piece of code serve it and NumPy's.

Torch is not imported for that: whoever holds a tensor has loaded it already.
"""

import sys
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import ConfigError, Vector, require

Value = TypeVar("Value")

CPU = "cpu"


def open_gpu(name: str) -> Any:
    """Return the torch device that the key `device` names, or None for the CPU."""
    if name == CPU:
        return None
    require("torch", f"device={name}")
    import torch

    if int(name.partition(":")[2] or 0) >= (count := torch.cuda.device_count()):
        raise ConfigError(
            f"device={name} cannot be honoured: torch finds {count} CUDA "
            f"device{'s' * (count != 1)} on this machine. Use device=cpu."
        )
    return torch.device(name)


def is_tensor(value: object) -> bool:
    return type(value) is not np.ndarray and isinstance(
        value, getattr(sys.modules.get("torch"), "Tensor", ())
    )


def library_of(vector: Vector) -> Any:
    """Return NumPy, or torch for a tensor. They name most functions alike."""
    return sys.modules["torch"] if is_tensor(vector) else np


def upload(array: Any, gpu: Any) -> Any:
    """Return an array or a tensor on a device. With None for the device, it stays as it is."""
    if gpu is None:
        return array
    if is_tensor(array):
        return array.to(gpu)
    # Nobody else holds the copy, so there is no need to wait for the device to take it.
    return sys.modules["torch"].from_numpy(array.copy()).to(gpu, non_blocking=True)


def beside(array: Any, like: Any) -> Any:
    """Return an array on the device of `like`, or as it is if that is an array too."""
    return upload(array, like.device if is_tensor(like) else None)


def as_tensor(values: Any) -> Any:
    """Return a tensor where it is, or a copy of an array as one on the CPU."""
    return values.detach() if is_tensor(values) else sys.modules["torch"].tensor(values)


def download(value: Value) -> Value:
    """Return a tensor as a NumPy array, and anything else as it is."""
    tensor: Any = value
    return tensor.detach().cpu().numpy() if is_tensor(value) else value


def held_as(tensor: Any, like: Vector) -> Vector:
    """Return a tensor as an array if `like` is one."""
    held: Vector = tensor if is_tensor(like) else download(tensor)
    return held


def joined(*vectors: Vector) -> Vector:
    whole: Vector = library_of(vectors[0]).concatenate(vectors)
    return whole


def zeros_like(vector: Vector) -> Vector:
    zeros: Vector = library_of(vector).zeros_like(vector)
    return zeros


def typed_as(values: Any, like: Any) -> Vector:
    typed: Vector = values.to(like.dtype) if is_tensor(like) else np.asarray(values, like.dtype)
    return typed


def as_numpy(values: Any) -> NDArray[Any]:
    """NumPy has no bfloat16, and float32 holds each of its numbers exactly."""
    if is_tensor(values):
        values = (values.float() if "bfloat" in str(values.dtype) else values).numpy(force=True)
    return np.asarray(values)
