import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge_flower import ConfigError
from bridge_flower.common import Clock
from bridge_flower.common.npy import MalformedError
from bridge_flower.devices.addresses import checked_address
from bridge_flower.devices.direct.protocol import wire

RUN = bytes(range(16))


def header(size, version=1, run=RUN, round=5):
    return struct.pack("!B16sIIQ", version, run, round, 0, size)


def test_an_answer_is_laid_out_as_the_docs_say():
    assert list(wire.frames(RUN, Clock(5), [b"ab", b"c"])) == [header(3) + b"abc"]


@pytest.mark.parametrize("size", [0, 1, 2**20 - 34, 2**20 - 33, 2**20 - 32, 2**21 - 33, 5 * 2**20])
def test_any_size_crosses_in_frames(size):
    data = np.random.default_rng(0).bytes(size)
    frames = list(wire.frames(RUN, Clock(5, 1), [data[:7], data[7:], b""]))
    stream = iter([*frames, b"the next"])

    assert wire.read_answer(RUN, stream, Clock(5), size) == (Clock(5, 1), data)
    assert max(map(len, frames)) <= 2**20
    assert list(stream) == [b"the next"]


@pytest.mark.parametrize(
    ("frames", "words"),
    [
        ([], "no header"),
        ([header(0, version=2)], "version 1"),
        ([header(0, run=bytes(16))], "another run"),
        ([header(0, round=4)], "replayed"),
        ([header(2**60)], "larger than"),
        ([header(3) + b"abcd"], "do not add up"),
        ([header(3) + b"a", b"b", b"c"], "do not add up"),
        ([header(2**20) + bytes(2**20 - 33)], "do not add up"),
    ],
)
def test_bad_answers_are_refused(frames, words):
    with pytest.raises(MalformedError, match=words):
        wire.read_answer(RUN, iter(frames), Clock(5), 2**20)


def test_packets_of_every_kind_share_a_payload():
    payload = b"".join(
        wire.bundle(map(wire.encode, [np.arange(3.0), None, b"junk", np.ones(1, "f")]))
    )
    first, nothing, junk, last, beyond = wire.unbundle(memoryview(payload), 5)
    assert (first.tolist(), nothing, junk, last.dtype, beyond) == ([0, 1, 2], None, b"", "f", b"")


@given(st.binary(max_size=40))
def test_no_payload_raises(payload):
    assert set(wire.unbundle(memoryview(payload), 3)) <= {None, b""}


@pytest.mark.parametrize("address", ["unix:/tmp/x", "host", "h:0", "h:65536", "a/b:1", "a,b:1", 7])
def test_only_host_and_port_is_an_address(address):
    with pytest.raises(ConfigError, match="host:port"):
        checked_address(address)
