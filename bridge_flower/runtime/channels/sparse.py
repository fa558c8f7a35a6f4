"""Sending only the largest changes to a node's public copy, which all its neighbours hold.

A copy lags behind its node, so a mean of copies would drag every model back. A node therefore sums
all that its copy has lacked, round after round, and feeds a share of that remainder into each code.
Over time the copies then add up to the vectors, as in CHOCO-SGD (Koloskova, Stich and Jaggi, ICML
2019). It also screens with its own copy, so that a defence compares like with like.
"""

import math
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import Indices, Packet, State, Vector
from bridge_flower.common.npy import MalformedError
from bridge_flower.runtime.channels.compression import is_vector

NOTES = "sparse."
_COPY, _REMAINDER = f"{NOTES}copy", f"{NOTES}remainder"

ONE_IN, LEAST_CHANGES = 12, 64
"""A code changes one value in so many, but in a small model at least so many."""
FEEDBACK = 0.25
"""The share of the remainder in each code. A value waits some rounds for its turn, so the whole
remainder would overshoot, and the models would swing ever wider."""
MOST_CODES = 64
"""In one message. So many take about as many bytes as the whole vector."""

_HEADER = struct.Struct("!fII")  # the unit, the number of entries, and their deflated size
_UNIT = 1.25
"""Of the least change that is sent. Most are little larger than that."""
_LEVELS = np.array([*range(8), *((8 + i % 8) << i // 8 for i in range(120))], np.float32)
"""A change's size in units, by its byte. Their range lets arrays of any scale share a unit."""
_BOUNDS = (_LEVELS[:-1] + _LEVELS[1:]) / 2
_SIGNED = np.concatenate([_LEVELS, -_LEVELS])
_LONGEST_GAP = 256


class Change(NamedTuple):
    before: Vector
    code: bytes | None
    """None if the copy must go whole."""
    copy: Vector

    @property
    def size(self) -> int:
        return self.copy.nbytes if self.code is None else len(self.code)


@dataclass
class Sparsifier:
    """Keeps each node's public copy and remainder, in its notes."""

    _coming: dict[int, tuple[Vector, Change]] = field(default_factory=dict)
    """A host asks for a change when it sends and again when it steps, and it is made once."""

    def start(self, w: Vector, vector: Vector) -> State:
        """The neighbours start from the same parameters, but know no auxiliary vector."""
        copy = np.zeros_like(vector)
        copy[: len(w)] = w[: len(copy)]
        return {_COPY: copy, _REMAINDER: np.zeros_like(vector)}

    def change(self, node: int, notes: State, vector: Vector) -> Change:
        """Return what a node with this vector sends in the coming exchange."""
        held = notes[_COPY]
        seen, change = self._coming.get(node, (vector, None))
        if not (change and change.before is held and np.array_equal(seen, vector)):
            code = None
            if (held.shape, held.dtype) == (vector.shape, vector.dtype):
                code = encoded(vector, held, notes[_REMAINDER])
            change = Change(held, code, vector if code is None else decoded(code, held))
            self._coming[node] = vector, change
        return change

    def sent(self, node: int, notes: State, vector: Vector) -> Change:
        """As `change`, and note that the neighbours now hold it."""
        change = self.change(node, notes, vector)
        del self._coming[node]
        if change.code is None:
            notes[_REMAINDER] = np.zeros_like(vector)
        else:
            notes[_REMAINDER] = vector - change.copy + notes[_REMAINDER]
        notes[_COPY] = change.copy
        return change


@np.errstate(all="ignore")
def encoded(vector: Vector, held: Vector, remainder: Vector) -> bytes | None:
    """Return the code of the largest changes, or None if one is too large or not finite."""
    wanted = FEEDBACK * remainder
    wanted += vector
    wanted -= held
    sizes, left_out = np.abs(wanted), len(held) - _most_changes(len(held))
    if not (largest := float(sizes.max())) < np.finfo(np.float32).max / 2:
        return None
    least = np.partition(sizes, left_out)[left_out]
    chosen = np.flatnonzero(sizes >= least if least else sizes)
    if (spare := len(chosen) - _most_changes(len(held))) > 0:
        chosen = np.delete(chosen, np.flatnonzero(sizes[chosen] == least)[:spare])
    # If every value fits, the least may be nearly 0, and a finer unit would only cost bytes.
    finest = largest / float(_LEVELS[-1] if left_out else 64)
    unit = np.float32(max(_UNIT * float(least), finest, float(np.finfo(np.float32).tiny)))
    changes = wanted[chosen]
    # A running variance must not come out negative. A copy stops at 0, and is not taken past it.
    floor = np.where(vector[chosen] >= 0, -held[chosen], -np.inf)
    changes = np.maximum(changes, floor)
    levels = np.searchsorted(_BOUNDS, np.abs(changes) / unit) + 128 * (changes < 0)
    return _packed(unit, chosen, levels)


@np.errstate(all="ignore")
def decoded(codes: bytes | memoryview, held: Packet) -> Vector:
    """Return the copy after some codes, which may be hostile, or raise `MalformedError`."""
    if not is_vector(held) or held.ndim != 1:
        raise MalformedError("its code has no copy to start from")
    copy = None
    for places, changes in _unpacked(memoryview(codes), len(held)):
        copy = held.copy() if copy is None else copy
        before = copy[places]
        after = before + changes
        after[(before > 0) & (after < 0)] = 0
        copy[places] = after
    return held if copy is None else copy


def _most_changes(values: int) -> int:
    return max(math.ceil(values / ONE_IN), min(values, LEAST_CHANGES))


def _packed(unit: np.float32, places: Indices, levels: NDArray[Any]) -> bytes:
    """A gap too long for a byte is bridged by entries that change nothing."""
    fillers, last_gaps = np.divmod(np.diff(places, prepend=-1) - 1, _LONGEST_GAP)
    rows = np.cumsum(fillers + 1) - 1
    count = len(places) + int(fillers.sum())
    gaps, values = np.full(count, _LONGEST_GAP - 1, np.uint8), np.zeros(count, np.uint8)
    gaps[rows], values[rows] = last_gaps, levels
    # Gaps and levels each get their own Huffman code. Neither has repeats worth searching for.
    deflate = zlib.compressobj(wbits=-15, memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
    data = deflate.compress(gaps.data) + deflate.flush(zlib.Z_BLOCK)
    data += deflate.compress(values.data) + deflate.flush()
    return _HEADER.pack(unit, count, len(data)) + data


def _unpacked(codes: memoryview, values: int) -> Iterator[tuple[Indices, Vector]]:
    """Yield each code's places, which rise, and their changes. A count is checked before use."""
    for _ in range(MOST_CODES):
        if len(codes) < _HEADER.size:
            break
        unit, count, size = _HEADER.unpack_from(codes)
        data, codes = codes[_HEADER.size :][:size], codes[_HEADER.size :][size:]
        if count > _most_changes(values) + values // _LONGEST_GAP or len(data) != size:
            raise MalformedError("its code is longer than a code can be")
        inflate = zlib.decompressobj(wbits=-15)
        try:
            entries = np.frombuffer(inflate.decompress(data, 2 * count + 1), np.uint8)
        except zlib.error as error:
            raise MalformedError("its code is unreadable") from error
        if len(entries) != 2 * count or not inflate.eof or inflate.unused_data:
            raise MalformedError("its code has another length than it announced")
        if int(entries[:count].sum(dtype=np.int64)) + count > values:
            raise MalformedError("its code changes a value beyond the model")
        places = np.cumsum(entries[:count].astype(np.intp) + 1) - 1
        yield places, _SIGNED[entries[count:]] * np.float32(unit)
    if len(codes):
        raise MalformedError("it has too many codes, or a part of one")
