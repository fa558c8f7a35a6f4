"""An app's model as the one flat vector that a host steps, and back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict

from bridge_flower.common import ConfigError, Vector
from bridge_flower.common.layout import Layout
from bridge_flower.common.npy import MalformedError, view_npy
from bridge_flower.server.forms import places_in

Model = dict[str, Array]


@dataclass(frozen=True)
class _Slot:
    """Where one array lies in the vector, and how it is encoded."""

    place: slice
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    header: bytes

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def real(self) -> np.dtype[Any]:
        return np.finfo(self.dtype).dtype.newbyteorder(self.dtype.byteorder)


class RecordLayout:
    """The vector holds the arrays that are floating-point and finite in the initial model.

    A complex number lies there as its two parts. The other arrays, such as counters and masks, are
    buffers. Where clients keep a part to themselves, the model is the rest, as they reply with it.
    """

    def __init__(self, first: Mapping[str, Array], places: Mapping[str, str] | None = None) -> None:
        """`places` has the keys of such a reply, each with its key in the server's first model."""
        self._places, self._all_keys = places or {}, set(first)
        self.initial = ArrayRecord(self.shared(first))
        self.keys, self._slots, size = list(self.initial), dict[str, _Slot](), 0
        for key, array in self.initial.items():
            try:
                values = view_npy(array.data)
            except MalformedError as error:
                raise ConfigError(
                    f"The app's first model is unusable at {key!r}: {error}."
                ) from None
            if values.dtype.kind in "fc" and np.isfinite(values).all():
                about = {"descr": values.dtype.str, "fortran_order": False, "shape": values.shape}
                np.lib.format.write_array_header_1_0(header := BytesIO(), about)
                place = slice(size, size := size + as_reals(values).size)
                self._slots[key] = _Slot(place, values.shape, values.dtype, header.getvalue())
        if not size:
            raise ConfigError(
                "The app's first model has no floating-point arrays to screen. Start the strategy "
                "from the model's weights. Trees, such as XGBoost's, have none to compare."
            )
        self._dtype = np.result_type(np.float32, *(slot.real for slot in self._slots.values()))
        self._dtype_names = {key: str(slot.dtype) for key, slot in self._slots.items()}
        self._size, self._key_set = size, set(self.keys)
        self.parts = Layout.named(
            {key: [*slot.shape, *[2] * slot.is_complex] for key, slot in self._slots.items()}
        )

    def __len__(self) -> int:
        return self._size

    def place(self, key: str) -> slice:
        return self._slots[key].place

    @property
    def is_part(self) -> bool:
        return bool(self._places)

    def shared(self, model: Mapping[str, Array]) -> Model:
        """Return what replies hold of a model, which may be the server's whole one."""
        if self._places and model.keys() == self._all_keys:
            return {key: model[place] for key, place in self._places.items()}
        return dict(model)

    def names_in(self, content: RecordDict) -> list[str]:
        """Return the names of the records that have the model's keys, as a control variate does."""
        records = content.array_records.items()
        return [name for name, record in records if record.keys() == self._key_set]

    def with_complex(self, reals: Vector, others: Mapping[str, Array]) -> Vector:
        """Complete a vector of an earlier release, which left the complex arrays out."""
        w = np.empty(self._size, self._dtype)
        for key, slot in self._slots.items():
            if slot.is_complex:
                w[slot.place] = as_reals(view_npy(others[key].data).astype(slot.dtype)).ravel()
            else:
                w[slot.place], reals = np.split(reals, [math.prod(slot.shape)])
        return w

    def vector(self, model: Mapping[str, Array]) -> Vector:
        """An array of another floating-point type is cast."""
        w, model = np.empty(self._size, self._dtype), self.shared(model)
        for key, slot in self._slots.items():
            values = view_npy(model[key].data)
            if values.shape != slot.shape or (values.dtype.kind == "c" and not slot.is_complex):
                raise MalformedError(
                    f"its array {key!r} is {values.dtype}{list(values.shape)}, and the first "
                    f"model's is {slot.dtype}{list(slot.shape)}"
                )
            w[slot.place] = as_reals(
                values.astype(slot.dtype) if slot.is_complex else values
            ).ravel()
        return w

    def buffers(self, model: Mapping[str, Array]) -> dict[str, Array]:
        shared = self.shared(model)
        return {key: shared[key] for key in self.keys if key not in self._slots}

    def record(self, w: Vector, buffers: Mapping[str, Array]) -> ArrayRecord:
        return ArrayRecord(self.arrays(w, buffers))

    def arrays(self, w: Vector, buffers: Mapping[str, Array]) -> Model:
        arrays, buffers = {}, self.shared(buffers)
        for key in self.keys:
            if slot := self._slots.get(key):
                data = slot.header + w[slot.place].astype(slot.real, copy=False).tobytes()
                arrays[key] = Array(self._dtype_names[key], slot.shape, "numpy.ndarray", data)
            else:
                arrays[key] = buffers[key]
        return arrays


def part_of(whole: Mapping[str, Array], part: Mapping[str, Array]) -> dict[str, str]:
    """Return the key that each array of a part has in a larger model, or nothing if it is none."""
    if len(part) >= len(whole):
        return {}
    shapes = ({key: view_npy(a.data).shape for key, a in each.items()} for each in (whole, part))
    return places_in(*shapes)


def within(model: Mapping[str, Array], like: Mapping[str, Array]) -> Model:
    """Return a model in the form of a larger one, from which it takes what it lacks."""
    places = part_of(like, model)
    return {**like, **{place: model[key] for key, place in places.items()}} if places else {**model}


def as_reals(values: Vector) -> Vector:
    """Give complex numbers a last axis for their two parts."""
    return np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values
