"""Nested numbers and tensors as two arrays of bytes, which a node's state and a file can hold."""

import json
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridge_flower.common import Vector
from bridge_flower.common.gpu import as_tensor, download, held_as


def packed(value: Any, like: Vector) -> tuple[Vector, Vector]:
    """Return a value's layout as JSON, and the bytes of its tensors on the device of `like`."""
    chunks = [torch.zeros(0, dtype=torch.uint8, device=like.device)]

    def described(value: Any) -> Any:
        if isinstance(value, Tensor):
            dtype = str(value.dtype).removeprefix("torch.")
            if not value.ndim and not value.is_complex():
                return ["number", dtype, value.item()]
            flat = value.detach().to_dense().to(like.device).contiguous().view(-1)
            chunks.append(flat.view(torch.uint8))
            return ["tensor", dtype, value.shape, len(chunks[-1])]
        if isinstance(value, np.ndarray):
            return ["array", described(torch.from_numpy(value.copy()))]
        if isinstance(value, dict):
            return ["dict", [[described(key), described(each)] for key, each in value.items()]]
        if isinstance(value, deque):
            return ["deque", value.maxlen, list(map(described, value))]
        if isinstance(value, list | tuple):
            return ["list" if isinstance(value, list) else "tuple", list(map(described, value))]
        return value.item() if isinstance(value, np.generic) else value

    layout: Any = np.frombuffer(json.dumps(described(value)).encode(), np.uint8)
    return layout, held_as(torch.cat(chunks), like)


def unpacked(layout: Vector, tensors: Vector) -> Any:
    rest = as_tensor(tensors)

    def rebuilt(value: Any) -> Any:
        nonlocal rest
        match value:
            case ["number", dtype, number]:
                return torch.tensor(number, dtype=getattr(torch, dtype))
            case ["tensor", dtype, shape, size]:
                chunk, rest = rest[:size], rest[size:]
                return chunk.clone().view(getattr(torch, dtype)).view(shape)
            case ["array", tensor]:
                return download(rebuilt(tensor))
            case ["dict", pairs]:
                return {rebuilt(key): rebuilt(each) for key, each in pairs}
            case ["deque", length, members]:
                return deque(map(rebuilt, members), length)
            case [kind, members]:
                return (list if kind == "list" else tuple)(map(rebuilt, members))
        return value

    return rebuilt(json.loads(download(layout).tobytes()))
