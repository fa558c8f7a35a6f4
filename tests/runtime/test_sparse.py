"""Sparse codes: by themselves, in a simulation, and on links that break."""

import struct
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st
from placements import SMALL
from processes import free_ports

from bridge_flower import simulate
from bridge_flower.common import Clock
from bridge_flower.common.npy import MalformedError
from bridge_flower.devices.direct.fetching.link import Link
from bridge_flower.devices.direct.protocol import wire
from bridge_flower.devices.direct.protocol.trail import Trail, TrailReceiver, TrailSender
from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local.carry_over import carried_over
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.runtime.channels import sparse
from bridge_flower.runtime.channels.sparse import MOST_CODES, Sparsifier, decoded, encoded
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan


def code_of(gaps, levels, unit=1.0, count=None):
    """Write a code as docs/security.md describes it."""
    data = zlib.compress(bytes(gaps) + bytes(levels), wbits=-15)
    return struct.pack("!fII", unit, len(gaps) if count is None else count, len(data)) + data


def through(vector, held):
    return decoded(encoded(vector, held, np.zeros_like(held)), held)


def walk(size, rounds):
    """Yield the vectors of a node that drifts from 0, with the changes of its public copy."""
    rng, sparsifier, vector = np.random.default_rng(0), Sparsifier(), np.zeros(size, np.float32)
    notes, drift = sparsifier.start(vector, vector), rng.standard_normal(size, np.float32)
    for _ in range(rounds):
        vector = vector + drift + rng.standard_normal(size, np.float32)
        yield vector, sparsifier.sent(0, notes, vector)


def test_a_code_written_by_hand():
    copy = decoded(code_of([1, 0, 255, 3], [3, 128 + 1, 0, 17], 0.5), np.ones(300, np.float32))
    changed = {place: value for place, value in enumerate(copy.tolist()) if value != 1}
    assert changed == {1: 2.5, 2: 0.5, 262: 10}  # the level 17 stands for 18 units


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("size", "kept"), [(1, 1), (100, 64), (12_000, 1000)])
def test_only_the_largest_changes_are_sent(dtype, size, kept):
    vector = np.random.default_rng(size).standard_normal(size).astype(dtype)
    vector[size // 2 : size // 2 + size // 10] = 0  # a gap too long for one byte
    vector[0] = 1e4  # which must not crowd out the rest
    copy = through(vector, np.zeros(size, dtype))
    largest = np.argsort(-abs(vector))[:kept]
    assert copy.dtype == dtype
    assert np.flatnonzero(copy).tolist() == sorted(largest)
    np.testing.assert_allclose(copy[largest], vector[largest], rtol=1 / 3)


def test_equal_changes_take_turns():
    vector, copy = np.ones(1200, np.float32), np.zeros(1200, np.float32)
    for turn in range(1, 13):
        assert np.count_nonzero(copy := through(vector, copy)) == 100 * turn


def test_over_time_the_copies_add_up_to_the_vectors(monkeypatch):
    def lack():
        return abs(sum(vector - change.copy for vector, change in walk(1200, 400))).mean()

    fed_back = lack()
    monkeypatch.setattr(sparse, "FEEDBACK", 0)
    assert fed_back < lack() / 20


def test_a_variance_never_turns_negative():
    rng, sparsifier = np.random.default_rng(0), Sparsifier()
    notes = sparsifier.start(*[np.ones(1000, np.float32)] * 2)
    for _ in range(50):
        assert sparsifier.sent(0, notes, rng.random(1000, np.float32) ** 8).copy.min() >= 0


@pytest.mark.parametrize("odd", [[np.nan, 1], [np.inf, 1], [3e38, 1], [1, 2, 3]])
def test_what_no_code_can_carry_goes_whole_and_codes_then_go_on(odd):
    sparsifier, fine = Sparsifier(), np.float32([1, 2])
    notes = sparsifier.start(fine, fine)
    changes = [sparsifier.sent(0, notes, vector) for vector in (np.float32(odd), fine, fine)]
    assert [change.code is None for change in changes] == [True, True, False]
    assert changes[-1].copy.tolist() == [1, 2]


BOMB = zlib.compress(bytes(10**7), wbits=-15)
HOSTILE = {
    "a huge count": code_of([0], [1], count=2**32 - 1),
    "more changes than a code has": code_of([0] * 200, [1] * 200),
    "fewer entries than announced": code_of([0], [1], count=2),
    "a bomb": struct.pack("!fII", 1, 5, len(BOMB)) + BOMB,
    "a huge size": struct.pack("!fII", 1, 0, 2**32 - 1),
    "a place past the end": code_of([255, 255, 255, 232], [1] * 4),
    "half a code": code_of([0], [1])[:-1],
    "too many codes": code_of([0], [1]) * (MOST_CODES + 1),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_code_is_refused_in_little_memory(name):
    held = np.zeros(1000, np.float32)
    tracemalloc.start()
    try:
        with pytest.raises(MalformedError):
            decoded(HOSTILE[name], held)
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()
    assert not held.any()


ENTRIES = st.integers(0, 9).flatmap(lambda n: st.tuples(*[st.binary(min_size=n, max_size=n)] * 2))
CODES = st.builds(lambda entries, unit: code_of(*entries, unit), ENTRIES, st.floats(width=32))


@settings(max_examples=150)
@given(parts=st.lists(CODES | st.binary(max_size=20), max_size=3), flip=st.integers(0, 200))
def test_any_bytes_spoil_only_the_liars_copy_and_only_until_it_sends_a_vector(parts, flip):
    def deliver(*packets):
        return receiver.packets(memoryview(b"".join(wire.bundle(map(wire.encode, packets)))), 2)

    like, data = np.arange(600, dtype=np.float32), np.frombuffer(b"".join(parts), np.uint8).copy()
    data[flip : flip + 1] ^= 16
    receiver = TrailReceiver([like, like])
    for _ in range(2):
        liars, honest = deliver(b"\0" + data.tobytes(), b"\0")
        assert isinstance(liars, bytes) or (liars.shape, liars.dtype) == (like.shape, like.dtype)
        assert honest.tolist() == list(range(600))
    assert len(receiver.digests()) == 32
    assert deliver(like + 1, like)[0].tolist() == list(range(1, 601))


def test_a_neighbour_gets_the_codes_since_its_copy_or_else_the_whole_one():
    def fetched(held):
        receiver, sender = TrailReceiver([held]), TrailSender()
        sender.told(receiver.digests())
        payload = b"".join(sender.payload([trail]))
        np.testing.assert_array_equal(receiver.packets(memoryview(payload), 1)[0], trail.copy)
        return len(payload) - 8 - 1  # its own size, and the mark of codes

    trail, changes = None, [change for _, change in walk(12_000, MOST_CODES + 5)]
    for change in changes:
        trail = Trail.after(change, Trail.after(change, trail))  # a round may be offered twice
    assert len(trail.codes) == MOST_CODES
    assert fetched(changes[-1].copy) == 0
    for missed in (1, 20):
        assert fetched(changes[-missed].before) == sum(c.size for c in changes[-missed:])
    (damaged := changes[-1].before.copy())[7] += 1
    for held in (changes[0].before, damaged, damaged[:-1], None, b""):
        assert fetched(held) == 48_000 + 127  # as an .npy


def test_a_peer_with_another_compression_blames_the_config_and_not_the_version():
    asked = wire.request(bytes(16), Clock()) + TrailReceiver([None]).digests()
    with pytest.raises(MalformedError, match="another config"):
        wire.read_request(b"another run's id", asked)
    with pytest.raises(MalformedError, match="does not speak"):
        wire.read_request(bytes(16), asked)


def test_peers_whose_links_keep_breaking_send_no_whole_vector(monkeypatch):
    def hold(link, answer, coder):
        sizes.append(len(answer.payload))
        if answer.clock.round % 3 == 1 and (link, answer.clock) not in lost:
            lost.add((link, answer.clock))
            raise OSError  # the sender believes that this one has arrived
        real_hold(link, answer, coder)

    sizes, lost, real_hold = [], set(), Link._hold
    monkeypatch.setattr(Link, "_hold", hold)
    keys = SMALL | {"nodes": 4, "byzantine": 0, "attack": "none", "compression": "sparse"}
    addresses = {str(node): f"127.0.0.1:{port}" for node, port in enumerate(free_ports(4))}
    Path("f.toml").write_text(tomli_w.dumps(keys | {"round-grace": 60, "addresses": addresses}))
    peers = [Peer.open(Path("f.toml"), DeviceSettings(insecure=True), name) for name in addresses]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(Peer.run, peers))
    assert len(lost) == 4 * 3 * 2
    assert max(sizes) < 4 * 650 / 5
    for node, w in simulate(**keys).models.items():
        np.testing.assert_array_equal(results[node].models[node], w)


def test_a_copy_is_forgotten_with_the_compression_or_it_would_come_back_stale():
    keys = SMALL | {"overlay": "direct"}
    plans = [make_plan(make_config(keys, {"compression": name})) for name in ("sparse", "none")]
    coded, plain = (DeviceSettings().own_plan(plan, 0) for plan in plans)
    state = coded.host([0]).snapshot().states[0]
    assert carried_over(state, [], coded.host([0]), coded).keys() == state.keys()
    left = state.keys() - carried_over(state, [], plain.host([0]), plain).keys()
    assert left == {"sparse.copy", "sparse.remainder"}


@pytest.mark.filterwarnings("ignore:The loss rose")
def test_it_learns_unlike_data_as_well_and_both_feedback_and_screening_matter(monkeypatch):
    def run(**changes):
        keys = {"nodes": 8, "topology": "complete", "b": 1, "byzantine": 1, "rounds": 200}
        keys |= {"model": "mlp", "learning-rate": 0.4, "partition": "dirichlet", "eval-every": 200}
        summary = simulate(**keys | {"compression": "sparse"} | changes).summary
        return summary["accuracy"]["mean"], summary["bytes_sent"]

    (exact, whole), (coded, sent) = run(compression="none"), run()
    assert coded == pytest.approx(exact, abs=0.01)
    assert whole / sent > 40
    assert run(algorithm="dgd")[0] < 0.7
    monkeypatch.setattr(sparse, "FEEDBACK", 0)
    assert run()[0] < exact - 0.01
