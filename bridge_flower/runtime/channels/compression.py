"""Sending a vector as its change from the copy that the receiver already holds.

The change is taken from that copy, and not from the sender's last vector, so whatever one code
rounds away is part of the next (Koloskova, Stich and Jaggi, ICML 2019). Both ends call `restored`
on the same bytes, so their copies stay equal to the bit.
"""

import math
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import Packet, Vector

NONE, SPARSE = "none", "sparse"
BLOCK = 128
"""So many values share a scale, which costs each of them a quarter of a bit."""

_SCALE = np.dtype("<f4")


@dataclass(frozen=True)
class Codec:
    """A code is an array of bytes: each block's scale, and then each value in units of that."""

    bits: int
    top: int
    """What the largest value of a block becomes."""

    def size(self, values: int) -> int:
        """Return the bytes of a code."""
        return _SCALE.itemsize * math.ceil(values / BLOCK) + math.ceil(values * self.bits / 8)

    @np.errstate(all="ignore")
    def compressed(self, packet: Packet, held: Packet) -> Packet:
        """Return a packet's code, or the packet itself if `held` is no use to start from."""
        if not (is_vector(packet) and is_vector(held)):
            return packet
        if (packet.shape, packet.dtype) != (held.shape, held.dtype):
            return packet
        blocks = _in_blocks(packet - held)
        scales = (np.abs(blocks).max(axis=1) / self.top).astype(_SCALE)
        if not np.isfinite(scales).all():
            return packet
        blocks /= np.where(scales, scales, np.inf)[:, None]
        # A scale near the least float32 is rounded so coarsely that a value may pass the top.
        np.clip(blocks, -self.top, self.top, out=blocks)
        values = blocks.astype("<f2") if self.bits == 16 else np.rint(blocks)
        # A running variance near 0 must not come out negative, so such a value is rounded up.
        crossed = np.flatnonzero((packet >= 0) & (_added(held, values, scales) < 0))
        values = values.ravel()
        low = values[crossed]
        values[crossed] = np.minimum(np.nextafter(low, 2) if self.bits == 16 else low + 1, self.top)
        code = np.concatenate([scales.view(np.uint8), self._packed(values)])
        return code[: self.size(packet.size)]

    @np.errstate(all="ignore")
    def restored(self, sent: Packet, held: Packet) -> Packet:
        """Return what the receiver holds next. All but a code of the right size stays as it is."""
        if not (isinstance(sent, np.ndarray) and is_vector(held)):
            return sent
        if sent.dtype != np.uint8 or sent.shape != (self.size(held.size),):
            return sent
        split = _SCALE.itemsize * math.ceil(held.size / BLOCK)
        values = _in_blocks(self._unpacked(sent[split:])[: held.size])
        return _added(held, values, sent[:split].view(_SCALE))

    def _packed(self, values: Vector) -> NDArray[Any]:
        if self.bits == 16:
            return values.view(np.uint8)
        whole = values.astype(np.int8).view(np.uint8)
        return whole if self.bits == 8 else whole[::2] << 4 | whole[1::2] & 15

    def _unpacked(self, data: NDArray[Any]) -> NDArray[Any]:
        if self.bits == 16:
            return data.view("<f2")
        whole = data.view(np.int8)
        return whole if self.bits == 8 else np.stack([whole >> 4, whole << 4 >> 4], 1).ravel()


CODECS = {NONE: None, "float16": Codec(16, 1), "int8": Codec(8, 127), "int4": Codec(4, 7)}
COMPRESSIONS = (*CODECS, SPARSE)
"""The last has no `Codec`, since it changes what a node screens with. It is in sparse.py."""


def is_vector(packet: Packet) -> TypeGuard[Vector]:
    return isinstance(packet, np.ndarray) and packet.dtype in (np.float32, np.float64)


def _added(held: Vector, blocks: NDArray[Any], scales: Vector) -> Vector:
    change = np.multiply(blocks, scales[:, None], dtype=held.dtype)
    total: Vector = held + change.ravel()[: held.size].reshape(held.shape)
    return total


def _in_blocks(values: NDArray[Any]) -> Vector:
    """Return a copy with a row for each block, and zeros after the last value."""
    blocks = np.zeros((math.ceil(values.size / BLOCK), BLOCK), values.dtype)
    blocks.ravel()[: values.size] = values.ravel()
    return blocks
