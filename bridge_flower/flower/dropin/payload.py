"""What an attacker can forge in a record of any type, as arrays of real numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import Array
from numpy.typing import NDArray

from bridge_flower.common.npy import MalformedError, view_npy
from bridge_flower.flower.dropin.models import is_quantised
from bridge_flower.tasks.app.forging import in_type_of
from bridge_flower.tasks.app.layout import as_reals


def reals_in(record: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """Return a record's arrays, apart from the counters and masks beside a model's weights.

    In other records, they are the lists of floats and the bytes that `np.save` wrote. A complex
    array gets a last axis, for its two parts.
    """
    found = {key: values for key, value in record.items() if (values := _array(value)) is not None}
    weights = {key for key, values in found.items() if values.dtype.kind in "fc"}
    return {
        key: _real(values)
        for key, values in found.items()
        if key in weights or not weights or is_quantised(values)
    }


def opaque_in(record: Mapping[str, Any]) -> list[str]:
    """Return the keys of the bytes whose format is unknown."""
    return [key for key, v in record.items() if isinstance(v, bytes) and _array(v) is None]


def encoded_as(like: Any, forged: NDArray[Any] | bytes) -> Any:
    """Return what `reals_in` gave, or junk in its place, in the form of the value that it was."""
    if isinstance(like, bytes):
        return encoded_as(Array(view_npy(like)), forged).data
    if not isinstance(forged, bytes) and forged.shape == _real(_array(like)).shape:
        with np.errstate(invalid="ignore"):  # NaN, as an integer
            return in_type_of(like, forged)
    if isinstance(like, list):
        return []
    if isinstance(forged, bytes):
        return Array(like.dtype, like.shape, like.stype, forged)
    return Array(np.asarray(forged))


def _array(value: Any) -> NDArray[Any] | None:
    if isinstance(value, list):
        return np.array(value) if value and isinstance(value[0], float) else None
    try:
        return view_npy(value.data if isinstance(value, Array) else value)
    except MalformedError:  # the older API pads an empty model with such an array
        return None


def _real(values: Any) -> NDArray[Any]:
    return as_reals(values if values.dtype.kind in "fc" else values.astype(np.float64))
