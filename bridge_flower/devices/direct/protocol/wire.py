"""The bytes between peers. docs/security.md describes them; all that arrives is hostile."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from typing import NamedTuple

import numpy as np

from bridge_flower.common import Clock, Packet
from bridge_flower.common.npy import MAX_HEADER, MalformedError, view_npy
from bridge_flower.runtime.channels.compression import Codec

VERSION = 1
FRAME = 2**20
"""The size of each frame of an answer but the last: well under gRPC's limit for a message."""
MAX_REQUEST = 2**14
"""The most that one message to a peer may hold. A roster is sent in pieces of this size."""
OTHER_RUN = "it is in another run, or has another config"

Buffer = bytes | memoryview

_REQUEST = struct.Struct("!B16sII")  # version, run, round, exchange
_SIZE = struct.Struct("!Q")
_HEADER_SIZE = _REQUEST.size + _SIZE.size
REQUEST_SIZE = _REQUEST.size


class Answer(NamedTuple):
    clock: Clock
    payload: memoryview


def request(run: bytes, clock: Clock) -> bytes:
    return _REQUEST.pack(VERSION, run, clock.round, clock.exchange)


def read_request(run: bytes, data: bytes) -> Clock:
    is_ours = data[:1] == bytes([VERSION]) and len(data) >= _REQUEST.size
    # First, since a request is longer in a run with sparse codes.
    if is_ours and _REQUEST.unpack_from(data)[1] != run:
        raise MalformedError(OTHER_RUN)
    if not is_ours or len(data) != _REQUEST.size:
        raise MalformedError(f"it does not speak version {VERSION} of the wire format")
    return Clock(*_REQUEST.unpack(data)[2:])


def frames(run: bytes, clock: Clock, payload: Sequence[Buffer]) -> Iterator[bytes]:
    """Yield an answer, copying one frame of it at a time."""
    parts: list[Buffer] = [request(run, clock), _SIZE.pack(sum(map(len, payload)))]
    room = FRAME - _HEADER_SIZE
    for buffer in payload:
        rest = memoryview(buffer)
        while len(rest) > room:
            yield b"".join([*parts, rest[:room]])
            parts, rest, room = [], rest[room:], FRAME
        parts.append(rest)
        room -= len(rest)
    yield b"".join(parts)


def read_answer(run: bytes, stream: Iterator[bytes], oldest: Clock, limit: int) -> Answer:
    """Read one answer. Its header is checked before any memory is set aside for it."""
    frame = next(stream, b"")
    if len(frame) < _HEADER_SIZE:
        raise MalformedError("its answer has no header")
    clock = read_request(run, frame[: _REQUEST.size])
    [size] = _SIZE.unpack_from(frame, _REQUEST.size)
    if clock < oldest:
        raise MalformedError("it replayed an earlier round")
    if size > limit:
        raise MalformedError("its message is larger than our model")
    payload, filled, skip = np.empty(size, np.uint8).data, 0, _HEADER_SIZE
    while True:
        if len(frame) != min(FRAME, skip + size - filled):  # nor can it drip a byte at a time
            raise MalformedError("its frames do not add up to the size that it announced")
        payload[filled : filled + len(frame) - skip] = memoryview(frame)[skip:]
        filled, skip = filled + len(frame) - skip, 0
        if filled == size:
            return Answer(clock, payload.toreadonly())
        frame = next(stream, b"")


def pieces(data: bytes) -> Iterator[bytes]:
    return (data[start : start + MAX_REQUEST] for start in range(0, len(data), MAX_REQUEST))


def joined(stream: Iterator[bytes], limit: int) -> bytes:
    """Read what `pieces` made. A short piece is the last, so that none can be dripped."""
    data = bytearray()
    for piece in stream:
        data += piece
        if len(data) > limit:
            raise MalformedError("its message is too large")
        if len(piece) < MAX_REQUEST:
            break
    return bytes(data)


def encode(packet: Packet) -> list[Buffer]:
    """Return a packet as the pieces of an `.npy` file, without copying its values."""
    if not isinstance(packet, np.ndarray):
        return [packet or b""]
    header, values = BytesIO(), np.ascontiguousarray(packet)
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(values))
    return [header.getvalue(), values.ravel().view(np.uint8).data]


def bundle(packets: Iterable[list[Buffer]]) -> list[Buffer]:
    """Join encoded packets, each behind its size."""
    return [piece for p in packets for piece in (_SIZE.pack(sum(map(len, p))), *p)]


class Coder:
    """One end of one stream. Both ends begin with nothing, so a new stream begins whole."""

    def __init__(self, codec: Codec | None) -> None:
        self._codec, self._held = codec, dict[int, Packet]()

    def payload(self, packets: Sequence[Packet]) -> list[Buffer]:
        if codec := self._codec:
            packets = [codec.compressed(p, self._held.get(at)) for at, p in enumerate(packets)]
            self._restored(packets)
        return bundle(map(encode, packets))

    def packets(self, payload: memoryview, count: int) -> list[Packet]:
        return self._restored(unbundle(payload, count))

    def _restored(self, sent: Iterable[Packet]) -> list[Packet]:
        if not (codec := self._codec):
            return list(sent)
        self._held = {at: codec.restored(p, self._held.get(at)) for at, p in enumerate(sent)}
        return list(self._held.values())


def bundle_limit(packets: int, vector_bytes: int) -> int:
    return packets * (_SIZE.size + MAX_HEADER + vector_bytes)


def unbundle(payload: memoryview, count: int) -> Iterator[Packet]:
    return map(decode, entries(payload, count))


def entries(payload: memoryview, count: int) -> Iterator[memoryview | None]:
    for _ in range(count):
        size = int.from_bytes(payload[: _SIZE.size]) if len(payload) >= _SIZE.size else 1
        data, payload = payload[_SIZE.size :][:size], payload[_SIZE.size :][size:]
        yield data if size else None


def decode(entry: memoryview | None) -> Packet:
    """Return an array, None for an empty entry, or empty bytes for junk."""
    try:
        return None if entry is None else view_npy(entry)
    except MalformedError:
        return b""
