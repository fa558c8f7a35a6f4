"""Reading `.npy` bytes that a peer sent, without trusting them and without a copy."""

import math
import threading
from functools import lru_cache
from io import BytesIO
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

MAX_HEADER = 1024
_PREFIX = npy_format.magic(1, 0)  # the version that NumPy writes for every numeric array
_HEADER_START = len(_PREFIX) + 2
# NumPy parses a header with `ast`, which in CPython 3.11 can fail if two threads use it at once.
_PARSER = threading.Lock()


class MalformedError(ValueError):
    """What a peer sent cannot be used. The message says why."""


@lru_cache(maxsize=1024)
def _parse(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        with _PARSER:
            return npy_format.read_array_header_1_0(BytesIO(header))
    except Exception as error:  # NumPy's parser lets errors of many kinds through
        raise MalformedError("its .npy header is unreadable") from error


def view_npy(data: bytes | memoryview) -> NDArray[Any]:
    """Return a read-only view of the numeric array in `data`. Nothing is allocated for it."""
    if not isinstance(data, bytes | memoryview) or data[: len(_PREFIX)] != _PREFIX:
        raise MalformedError("its bytes are not a .npy array")
    start = _HEADER_START + int.from_bytes(data[len(_PREFIX) : _HEADER_START], "little")
    if start > MAX_HEADER:
        raise MalformedError("its .npy header is too long")
    shape, fortran_order, dtype = _parse(bytes(data[len(_PREFIX) : start]))
    if dtype.kind not in "biufc":
        raise MalformedError("its dtype is not numeric")
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(data) - start:
        raise MalformedError("its length does not match its .npy header")
    try:
        return np.ndarray(shape, dtype, data, start, order="F" if fortran_order else "C")
    except (TypeError, ValueError) as error:  # an empty array can claim any other dimensions
        raise MalformedError("its shape is impossible") from error
