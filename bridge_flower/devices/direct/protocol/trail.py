"""Sparse codes on a link: a neighbour says which copy it holds, and gets the codes since then."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bridge_flower.common import Packet, Vector
from bridge_flower.common.npy import MalformedError
from bridge_flower.devices.direct.protocol.wire import Buffer, bundle, decode, encode, entries
from bridge_flower.runtime.channels.compression import is_vector
from bridge_flower.runtime.channels.sparse import MOST_CODES, Change, decoded

DIGEST_SIZE = 16
_UNKNOWN = bytes(DIGEST_SIZE)
_CODES = b"\0"
"""Codes go behind this byte. The header of an `.npy` file would add much to a small one."""


def digest_of(copy: Packet) -> bytes:
    if not is_vector(copy):
        return _UNKNOWN
    return hashlib.sha256(np.ascontiguousarray(copy).data).digest()[:DIGEST_SIZE]


class Trail(NamedTuple):
    """A public copy, and the latest codes that led to it. All of a node's streams share it."""

    copy: Vector
    digest: bytes
    codes: tuple[tuple[bytes, bytes], ...] = ()
    """Each comes after the digest of the copy that it changes."""

    @classmethod
    def after(cls, change: Change, earlier: "Trail | None") -> "Trail":
        if earlier and earlier.copy is change.copy:
            return earlier
        codes: tuple[tuple[bytes, bytes], ...] = ()
        if change.code is not None:
            is_next = earlier and earlier.copy is change.before
            start = earlier.digest if earlier and is_next else digest_of(change.before)
            codes = earlier.codes if earlier and earlier.digest == start else ()
            codes = (*codes, (start, change.code))[-MOST_CODES:]
        return cls(change.copy, digest_of(change.copy), codes)

    def since(self, held: bytes) -> list[Buffer]:
        """Return the codes for the holder of a copy, or the whole copy if that is shorter."""
        starts = [*(start for start, _ in self.codes), self.digest]
        if held not in starts:
            return encode(self.copy)
        first = max(at for at, start in enumerate(starts) if start == held)
        data = b"".join(code for _, code in self.codes[first:])
        return [_CODES, data] if len(data) < self.copy.nbytes else encode(self.copy)


class TrailSender:
    """The serving end of one stream. It needs only the digests of what the other end holds."""

    def __init__(self) -> None:
        self._held: dict[int, bytes] = {}

    def told(self, digests: bytes) -> None:
        starts = range(0, len(digests), DIGEST_SIZE)
        self._held |= {at: digests[i : i + DIGEST_SIZE] for at, i in enumerate(starts)}

    def payload(self, packets: Sequence[Packet | Trail]) -> list[Buffer]:
        held = self._held
        self._held = {at: p.digest for at, p in enumerate(packets) if isinstance(p, Trail)}
        return bundle(
            p.since(held.get(at, _UNKNOWN)) if isinstance(p, Trail) else encode(p)
            for at, p in enumerate(packets)
        )


class TrailReceiver:
    """The fetching end of one stream. It starts from the copies that earlier streams have left."""

    def __init__(self, held: Sequence[Packet]) -> None:
        self._held = held

    def digests(self) -> bytes:
        return b"".join(map(digest_of, self._held))

    def packets(self, payload: memoryview, count: int) -> list[Packet]:
        self._held = list(map(_followed, entries(payload, count), self._held))
        return self._held


def _followed(entry: memoryview | None, held: Packet) -> Packet:
    """A bad code is junk."""
    if entry is None or entry[:1] != _CODES:
        return decode(entry)
    try:
        return decoded(entry[1:], held)
    except MalformedError:
        return b""
