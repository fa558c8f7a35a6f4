"""Models as users hold them, taken apart into arrays and put together again.

A model is one array or tensor, or a mapping, list or tuple of them; a `state_dict` and an
`ArrayRecord` are mappings. Neither torch nor Flower is imported here: a caller that holds one of
their objects has loaded them already.
"""

import copy
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from bridge_flower.rules.npy import MalformedError, view_npy
from bridge_flower.rules.stack import Layers, is_finite

_ONLY = object()  # the key of a model that is a single array


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def _is_a(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def _entries(model: Any) -> dict[Hashable, Any]:
    if isinstance(model, Mapping):
        return dict(model.items())
    return dict(enumerate(model)) if isinstance(model, list | tuple) else {_ONLY: model}


def _read(entry: Any) -> tuple[NDArray[Any], Spec]:
    """Return the values of one array, tensor or Flower `Array`."""
    if _is_a(entry, "torch", "Tensor"):
        dtype = str(entry.dtype).removeprefix("torch.")
        try:
            # NumPy has no bfloat16, and half precision is screened in float32 anyway.
            narrow = entry.is_floating_point() and entry.element_size() < 4
            values = (entry.float() if narrow else entry).numpy(force=True)
        except (TypeError, RuntimeError) as error:
            raise MalformedError("it is not a dense tensor") from error
        return values, Spec(values.shape, dtype)
    if _is_a(entry, "flwr.app", "Array"):
        values = view_npy(entry.data)
        declared = (entry.stype, entry.dtype, entry.shape)
        if declared != ("numpy.ndarray", str(values.dtype), values.shape):
            raise MalformedError("its bytes do not match its declared type and shape")
    elif isinstance(entry, np.ndarray | np.generic):
        values = np.asarray(entry)
    else:
        raise MalformedError(f"it is a {type(entry).__name__}, not an array")
    return values, Spec(values.shape, str(values.dtype))  # unlike its name, with the byte order


def _write(values: NDArray[Any], like: Any, spec: Spec) -> Any:
    """Return `values` with the kind, shape, dtype and device of the entry `like`."""
    values = values.reshape(spec.shape)
    if _is_a(like, "torch", "Tensor"):
        return sys.modules["torch"].from_numpy(values).to(like.device, like.dtype)
    if _is_a(like, "flwr.app", "Array"):
        return type(like)(values.astype(like.dtype, copy=False))
    values = values.astype(like.dtype, copy=False)
    return values[()] if isinstance(like, np.generic) else values


def _named(key: Hashable) -> str:
    return "the array" if key is _ONLY else f"array {key!r:.60}"


@dataclass(frozen=True)
class Parts:
    """A model's arrays, as views where that is possible. They are never written to."""

    source: Any
    specs: dict[Hashable, Spec]
    arrays: dict[Hashable, NDArray[Any]]
    exempt: frozenset[Hashable] = frozenset()
    """Floating-point arrays that count as buffers, and so need not be finite."""

    @classmethod
    def of(cls, model: Any) -> Self:
        specs, arrays = {}, {}
        for key, entry in _entries(model).items():
            try:
                arrays[key], specs[key] = _read(entry)
            except MalformedError as error:
                raise MalformedError(f"{_named(key)} is unusable: {error}") from None
            if arrays[key].dtype.kind not in "biuf":
                raise MalformedError(f"{_named(key)} has dtype {specs[key].dtype}, not a real one")
        return cls(model, specs, arrays)

    def admit(self, model: Any) -> "Parts":
        """Return an untrusted model's parts in this one's order, if it is finite and alike."""
        other = Parts.of(model)
        for key in other.specs.keys() - self.specs.keys():
            raise MalformedError(f"{_named(key)} is not expected")
        for key, expected in self.specs.items():
            if key not in other.specs:
                raise MalformedError(f"{_named(key)} is missing")
            for field, found, wanted in zip(Spec._fields, other.specs[key], expected, strict=True):
                if found != wanted:
                    raise MalformedError(f"{_named(key)} has {field} {found}, not {wanted}")
        arrays = {key: other.arrays[key] for key in self.specs}
        admitted = Parts(model, self.specs, arrays, self.exempt)
        for key in admitted.not_finite():
            raise MalformedError(f"{_named(key)} holds NaN or infinity")
        return admitted

    def not_finite(self) -> Iterator[Hashable]:
        return (key for key, v in self.arrays.items() if self._screened(key) and not is_finite(v))

    def _screened(self, key: Hashable) -> bool:
        return self.arrays[key].dtype.kind == "f" and key not in self.exempt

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
    def buffers(self) -> dict[Hashable, NDArray[Any]]:
        """The arrays that are not averaged, such as integer and boolean ones."""
        return {key: values for key, values in self.arrays.items() if not self._screened(key)}

    def aliases(self) -> Iterator[tuple[Hashable, Hashable]]:
        """Yield each key whose memory is that of an earlier key, with that key."""
        firsts: dict[tuple[int, Spec], Hashable] = {}
        for key, entry in _entries(self.source).items():
            is_tensor = _is_a(entry, "torch", "Tensor")
            address = entry.data_ptr() if is_tensor else self.arrays[key].ctypes.data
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
            key: _write(np.array(buffers[key]) if key in buffers else next(remaining), like, spec)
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
