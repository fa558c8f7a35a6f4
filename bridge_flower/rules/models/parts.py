"""Models as users hold them, taken apart into arrays and put together again.

A model is one array or tensor, or a mapping, list or tuple of them; a `state_dict` and an
`ArrayRecord` are mappings. Neither torch nor Flower is imported here: a caller that holds one of
their objects has loaded them already.
"""

import copy
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common.gpu import download, is_tensor, upload
from bridge_flower.common.npy import MalformedError, view_npy
from bridge_flower.rules.stacks.backends import is_finite
from bridge_flower.rules.stacks.stack import Layers

_ONLY = object()  # the key of a model that is a single array


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def _is_a(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def _entries(model: Any) -> dict[Hashable, Any]:
    if type(model) is np.ndarray:
        return {_ONLY: model}
    if isinstance(model, Mapping):
        return dict(model.items())
    return dict(enumerate(model)) if isinstance(model, list | tuple) else {_ONLY: model}


def gpu_of(model: Any) -> Any:
    """Return the device of a model's first CUDA tensor, or None."""
    tensors = filter(is_tensor, _entries(model).values())
    return next((tensor.device for tensor in tensors if tensor.is_cuda), None)


def kind_of(values: Any) -> str:
    """Return NumPy's letter for the kind of an array's or a tensor's values."""
    if isinstance(values, np.ndarray):
        return str(values.dtype.kind)
    return "f" if values.is_floating_point() else "c" if values.is_complex() else "i"


@lru_cache(maxsize=64)
def _name(dtype: Any) -> str:
    """Unlike its `name`, this has the byte order. Cached, since NumPy is slow to spell it."""
    return str(dtype).removeprefix("torch.")


def _read(entry: Any, device: Any) -> tuple[Any, Spec]:
    """Return the values of an array, tensor or Flower `Array`: in NumPy, or else on `device`."""
    try:
        if is_tensor(entry):
            return _read_tensor(entry, device), Spec(tuple(entry.shape), _name(entry.dtype))
        values = _read_array(entry)
        spec = Spec(values.shape, _name(values.dtype))
        return upload(values, device), spec
    except MalformedError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
            raise  # no fault of the sender's
        raise MalformedError("it is not a dense tensor") from error


def _read_tensor(tensor: Any, device: Any) -> Any:
    if tensor.layout != sys.modules["torch"].strided or tensor.is_quantized:
        raise MalformedError("it is not a dense tensor")
    if device:
        return tensor.detach().to(device)
    # NumPy has no bfloat16, and half precision is screened in float32 anyway.
    narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if narrow else tensor).detach().cpu().numpy(force=True)


def _read_array(entry: Any) -> NDArray[Any]:
    if isinstance(entry, np.ndarray | np.generic):
        return np.asarray(entry)
    if not _is_a(entry, "flwr.app", "Array"):
        raise MalformedError(f"it is a {type(entry).__name__}, not an array")
    values = view_npy(entry.data)
    declared = (entry.stype, entry.dtype, entry.shape)
    if declared != ("numpy.ndarray", _name(values.dtype), values.shape):
        raise MalformedError("its bytes do not match its declared type and shape")
    return values


def _write(values: Any, like: Any, spec: Spec) -> Any:
    """Return `values` with the kind, shape, dtype and device of the entry `like`."""
    values = values.reshape(spec.shape)
    if is_tensor(like):
        tensor = values if is_tensor(values) else sys.modules["torch"].from_numpy(values)
        return tensor.to(like.device, like.dtype)
    values = download(values)
    if _is_a(like, "flwr.app", "Array"):
        return type(like)(values.astype(like.dtype, copy=False))
    values = values.astype(like.dtype, copy=False)
    return values[()] if isinstance(like, np.generic) else values


def _copy(values: Any) -> Any:
    return values.clone() if is_tensor(values) else np.array(values)


def _named(key: Hashable) -> str:
    return "the array" if key is _ONLY else f"array {key!r:.60}"


@dataclass(slots=True)
class Parts:
    """A model's arrays, as views where that is possible. They are never written to.

    With a `device` they are tensors on it, and otherwise NumPy's.
    """

    source: Any
    specs: dict[Hashable, Spec]
    arrays: dict[Hashable, NDArray[Any]]
    exempt: frozenset[Hashable] = frozenset()
    """Floating-point arrays that count as buffers, and so need not be finite."""
    device: Any = None

    @classmethod
    def of(cls, model: Any, device: Any = None) -> Self:
        specs, arrays = {}, {}
        for key, entry in _entries(model).items():
            try:
                arrays[key], specs[key] = _read(entry, device)
            except MalformedError as error:
                raise MalformedError(f"{_named(key)} is unusable: {error}") from None
            if kind_of(arrays[key]) not in "biuf":
                raise MalformedError(f"{_named(key)} has dtype {specs[key].dtype}, not a real one")
        return cls(model, specs, arrays, device=device)

    def admit(self, model: Any, *, unchecked: bool = False) -> "Parts":
        """Return an untrusted model's parts in this one's order, if it is alike and finite.

        With `unchecked`, the caller sees to the latter.
        """
        admitted = Parts(model, self.specs, self._arrays_in(model), self.exempt, self.device)
        for key in () if unchecked else admitted.not_finite():
            raise MalformedError(f"{_named(key)} holds NaN or infinity")
        return admitted

    def _arrays_in(self, model: Any) -> dict[Hashable, NDArray[Any]]:
        # For a small model, taking it apart would cost more than screening it.
        plain = type(model) is type(self.source) is np.ndarray
        if plain and (model.shape, model.dtype) == (self.source.shape, self.source.dtype):
            return {_ONLY: model}
        other = Parts.of(model, self.device)
        if other.specs != self.specs:
            self._refuse(other)
        return {key: other.arrays[key] for key in self.specs}

    def _refuse(self, other: "Parts") -> None:
        for key in other.specs.keys() - self.specs.keys():
            raise MalformedError(f"{_named(key)} is not expected")
        for key, expected in self.specs.items():
            if key not in other.specs:
                raise MalformedError(f"{_named(key)} is missing")
            for field, found, wanted in zip(Spec._fields, other.specs[key], expected, strict=True):
                if found != wanted:
                    raise MalformedError(f"{_named(key)} has {field} {found}, not {wanted}")

    def not_finite(self) -> Iterator[Hashable]:
        return (key for key, v in self.arrays.items() if self._screened(key) and not is_finite(v))

    def _screened(self, key: Hashable) -> bool:
        return kind_of(self.arrays[key]) == "f" and key not in self.exempt

    @property
    def packing(self) -> Hashable:
        """What models of equal `specs` may still differ in: their kinds, and the order of keys."""
        entries = _entries(self.source).items()
        return type(self.source), *((key, type(entry)) for key, entry in entries)

    @property
    def layers(self) -> Layers:
        """The floating-point arrays: together, the one vector that a rule screens."""
        return [values for key, values in self.arrays.items() if self._screened(key)]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the `layers`."""
        return [spec.shape for key, spec in self.specs.items() if self._screened(key)]

    @property
    def buffers(self) -> dict[Hashable, NDArray[Any]]:
        """The arrays that are not averaged, such as integer and boolean ones."""
        return {key: values for key, values in self.arrays.items() if not self._screened(key)}

    def aliases(self) -> Iterator[tuple[Hashable, Hashable]]:
        """Yield each key whose memory is that of an earlier key, with that key."""
        firsts: dict[tuple[int, Spec], Hashable] = {}
        for key, entry in _entries(self.source).items():
            held: Any = entry if is_tensor(entry) else self.arrays[key]
            address = held.data_ptr() if is_tensor(held) else held.ctypes.data
            if (first := firsts.setdefault((address, self.specs[key]), key)) != key:
                yield key, first

    def rebuild(
        self,
        layers: Sequence[NDArray[Any]],
        buffers: Mapping[Hashable, NDArray[Any]],
        ties: Mapping[Hashable, Hashable],
    ) -> Any:
        """Return a model like the source with these values, sharing no memory with `buffers`."""
        remaining = iter(layers)
        entries = {
            key: _write(_copy(buffers[key]) if key in buffers else next(remaining), like, spec)
            for (key, like), spec in zip(
                _entries(self.source).items(), self.specs.values(), strict=True
            )
        }
        entries |= {key: entries[first] for key, first in ties.items()}
        if isinstance(self.source, dict):
            rebuilt = copy.copy(self.source)  # keeps the `_metadata` of a state_dict
            rebuilt.update(entries)
            return rebuilt
        if isinstance(self.source, Mapping):
            return type(self.source)(entries)  # type: ignore[call-arg]
        if isinstance(self.source, list | tuple):
            return (list if isinstance(self.source, list) else tuple)(entries.values())
        return entries[_ONLY]
