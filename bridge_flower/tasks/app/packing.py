"""Plain data and Flower's records as an array of bytes, which a node's state can hold."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import datetime
from importlib import import_module
from io import BytesIO
from pathlib import PosixPath
from typing import Any

import msgpack
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.common import Parameters
from numpy.typing import NDArray

from bridge_flower.common.gpu import is_tensor
from bridge_flower.common.npy import view_npy

NOTHING: NDArray[Any] = np.empty(0, np.uint8)

# A type's place in this list is its code in checkpoints, so new ones go at the end.
_TYPES: list[Any] = [
    np.ndarray,
    np.generic,
    Array,
    Parameters,
    tuple,
    set,
    frozenset,
    ArrayRecord,
    ConfigRecord,
    MetricRecord,
    RecordDict,
    OrderedDict,
    Counter,
    deque,
    defaultdict,
    PosixPath,
    datetime,
]
_CODES = {kind: code for code, kind in enumerate(_TYPES)}
_TENSOR = 127
_FACTORIES = [int, float, list, dict, set]
_ARGUMENTS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    Array: lambda value: (value.dtype, value.shape, value.stype, value.data),
    Parameters: lambda value: (value.tensors, value.tensor_type),
    deque: lambda value: (list(value), value.maxlen),
    defaultdict: lambda value: (_FACTORIES.index(value.default_factory), dict(value)),
    PosixPath: lambda value: value.parts,
    datetime: lambda value: (value.isoformat(),),
}
"""What these types are made again from. The others are made from their items."""
_MAKERS: dict[type, Callable[..., Any]] = {
    defaultdict: lambda factory, items: defaultdict(_FACTORIES[factory], items),
    datetime: datetime.fromisoformat,
}


def pack(value: Any) -> NDArray[Any]:
    """Raise `TypeError` or `ValueError` for anything but plain data. Nothing is pickled."""
    return np.frombuffer(_dumps(value), np.uint8)


def unpack(data: NDArray[Any], default: Any = None) -> Any:
    return _loads(data.data) if len(data) else default


def _dumps(value: Any) -> bytes:
    data: bytes = msgpack.packb(value, default=_encode, strict_types=True)
    return data


def _loads(data: bytes | memoryview) -> Any:
    return msgpack.unpackb(data, ext_hook=_decode, strict_map_key=False)


def _encode(value: Any) -> Any:
    if is_tensor(value) and not value.requires_grad:  # an optimiser would hold on to a parameter
        return msgpack.ExtType(_TENSOR, _dumps([value.numpy(force=True), str(value.device)]))
    kind = np.generic if isinstance(value, np.generic) else type(value)
    if kind not in _CODES or (kind in (np.ndarray, np.generic) and value.dtype.kind not in "biufc"):
        raise TypeError(f"a {type(value).__name__} is not plain data")
    if kind in (np.ndarray, np.generic):
        np.save(file := BytesIO(), value)
        return msgpack.ExtType(_CODES[kind], file.getvalue())
    if kind in _ARGUMENTS:
        value = _ARGUMENTS[kind](value)
    return msgpack.ExtType(
        _CODES[kind], _dumps(dict(value) if hasattr(value, "keys") else [*value])
    )


def _decode(code: int, data: bytes) -> Any:
    if code == _TENSOR:
        values, device = _loads(data)
        return import_module("torch").from_numpy(values).to(device)
    kind = _TYPES[code]
    if kind in (np.ndarray, np.generic):
        return view_npy(data).copy() if kind is np.ndarray else view_npy(data)[()]
    return _MAKERS.get(kind, kind)(*_loads(data)) if kind in _ARGUMENTS else kind(_loads(data))
