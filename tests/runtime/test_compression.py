"""Codes of the change in a vector: by themselves, in a simulation, and on real links."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import tomli_w
from direct_network import RUN, Network
from hypothesis import given, settings
from hypothesis import strategies as st
from placements import SMALL, assert_same, run_on
from processes import free_ports

from bridge_flower import ConfigError, simulate
from bridge_flower.common import Clock
from bridge_flower.devices.direct.protocol import wire
from bridge_flower.devices.direct.protocol.transport import Route, call
from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.devices.trust.identity import tls_name
from bridge_flower.runtime.channels.compression import BLOCK, CODECS
from bridge_flower.runtime.channels.mail import Mail
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan, plan_without_data

HALF_A_STEP = {"float16": 2**-12, "int8": 1 / 254, "int4": 1 / 14}
every_codec = pytest.mark.parametrize("name", HALF_A_STEP)
INT4 = CODECS["int4"]


def through(codec, vector, held):
    return codec.restored(codec.compressed(vector, held), held)


def test_a_code_computed_by_hand():
    held = np.float32([1, 1, 1])
    code = INT4.compressed(np.float32([4.5, -0.1, 1.2]), held)
    assert code.tobytes() == b"\x00\x00\x00\x3f" + b"\x7e\x00"  # 0.5, and then 7, -2 and 0
    assert INT4.restored(code, held).tolist() == [4.5, 0, 1]


@every_codec
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [1, 127, 128, 129, 1001])
def test_each_value_is_within_half_a_step_of_its_own_block(name, dtype, size):
    rng, codec = np.random.default_rng(size), CODECS[name]
    magnitudes = np.repeat(10.0 ** rng.integers(-20, 20, size), BLOCK)[:size]
    vector, held = (rng.standard_normal(size) * magnitudes).astype(dtype), np.zeros(size, dtype)
    assert len(codec.compressed(vector, held)) == codec.size(size)
    copy = through(codec, vector, held)
    assert copy.dtype == dtype
    for start in range(0, size, BLOCK):
        block = slice(start, start + BLOCK)
        most = abs(vector[block]).max() * (HALF_A_STEP[name] + 1e-6)
        assert abs(copy[block] - vector[block]).max() <= most


@every_codec
def test_a_variance_near_zero_never_turns_negative(name):
    rng = np.random.default_rng(0)
    held = rng.random(1000, np.float32)
    variances = np.where(held < 0.9, 1e-9, 3 * held)
    copy = through(CODECS[name], variances, held)
    assert copy.min() >= 0
    assert abs(copy - variances).max() <= 2 * 2 * HALF_A_STEP[name]


def test_what_a_code_rounds_away_is_sent_later():
    """A steady drift, far below the step that its loud neighbour sets, is not lost."""
    held = np.zeros(2, np.float32)
    for round in range(1, 1001):
        held = through(INT4, vector := np.float32([(-1) ** round, round / 1000]), held)
    assert abs(held - vector).max() <= 2 / 14 + 1e-6
    for _ in range(9):
        held = through(INT4, vector, held)
    np.testing.assert_array_equal(held, vector)


@every_codec
def test_what_no_code_can_carry_goes_whole(name):
    codec, fine = CODECS[name], np.float32([3e38, 1])
    for odd in (None, b"junk", np.float32([np.nan, 1]), -fine, np.ones(3, "f4"), np.ones(2, int)):
        assert codec.compressed(odd, fine) is odd
        assert codec.compressed(fine, odd) is fine


@every_codec
@settings(max_examples=60)
@given(data=st.data())
def test_any_bytes_spoil_at_most_the_liars_own_copy_and_only_until_it_sends_a_vector(name, data):
    def deliver(packet):
        payload = b"".join(wire.bundle([wire.encode(packet), wire.encode(honest[0])]))
        return receiver.packets(memoryview(payload), 2)

    codec, like = CODECS[name], np.arange(5, dtype=np.float32)
    receiver, honest = wire.Coder(codec), [like]
    deliver(like)
    size = codec.size(5) + data.draw(st.sampled_from([0, 0, 0, -1, 1]))
    code = np.frombuffer(data.draw(st.binary(min_size=size, max_size=size)), np.uint8)
    honest[0] = codec.compressed(like, like)
    valid = Mail(dict(enumerate(deliver(code))), like).valid
    assert valid.pop(1).tolist() == like.tolist()
    assert not valid or (size == codec.size(5) and np.isfinite(valid[0]).all())
    assert deliver(like + 1)[0].tolist() == (like + 1).tolist()


def test_a_stream_begins_whole_and_then_carries_only_codes_even_across_skipped_rounds():
    vectors = np.random.default_rng(0).standard_normal((9, 1000), np.float32).cumsum(0)
    with ExitStack() as stack:
        net = Network(nx.path_graph(2), stack)
        net.wirings = [replace(wiring, compression="int4") for wiring in net.wirings]
        outbox = stack.enter_context(net.open(0)).outbox
        channel = stack.enter_context(
            Route(net.addresses[0], tls_name("0"), net.authority.node("1")).channel()
        )
        for rounds in ([0, 1, 4], [5, 8]):  # the connection breaks between these
            for round in rounds:
                outbox.publish(Clock(round), {"1": [vectors[round]]})
            sizes, receiver = [], wire.Coder(INT4)
            requests = (wire.request(RUN, Clock(round)) for round in rounds[-2:])
            stream = call(channel, "Fetch", requests, tls_name("1"), timeout=30)
            for round in rounds[-2:]:
                payload = wire.read_answer(RUN, stream, Clock(round), 5000).payload
                sizes.append(len(payload) - 8 - 128)  # its own size, and the header of an .npy
                [copy] = receiver.packets(payload, 1)
            assert sizes == [4000, 8 * 4 + 500]
            vector = vectors[rounds[-1]]
            error, change = abs(copy - vector), abs(vector - vectors[rounds[-2]]).max()
            may_be_rounded_up = (vector >= 0) & (vector < change / 13.9)
            assert error[~may_be_rounded_up].max() < change / 13.9
            assert error.max() < change / 6.99


@pytest.mark.parametrize(
    ("algorithm", "attack", "codec"),
    [("bridge-t", "gaussian", "int4"), ("robust", "nan", "int4"), ("robust", "gaussian", "sparse")],
)
def test_real_peers_end_as_the_simulation_does(algorithm, attack, codec):
    keys = SMALL | {"nodes": 5, "algorithm": algorithm, "attack": attack, "compression": codec}
    addresses = {str(node): f"127.0.0.1:{port}" for node, port in enumerate(free_ports(5))}
    Path("f.toml").write_text(tomli_w.dumps(keys | {"round-grace": 60, "addresses": addresses}))
    expected, device = simulate(**keys), DeviceSettings(insecure=True)
    peers = [Peer.open(Path("f.toml"), device, name) for name in addresses]
    with ThreadPoolExecutor(5) as pool:
        results = list(pool.map(Peer.run, peers))
    exact = simulate(**keys | {"compression": "none"}).models
    for node, w in expected.models.items():
        np.testing.assert_array_equal(results[node].models[node], w)
        assert not np.array_equal(w, exact[node])
    sent = sum(results[node].summary["bytes_sent"] for node in expected.models)
    assert sent == expected.summary["bytes_sent"]
    assert sent == 4 * 4 * (4 * 650 + 5 * (6 * 4 + 325)) if codec == "int4" else sent < 16 * 6 * 150


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("codec", ["int4", "sparse"])
@pytest.mark.parametrize("overlay", ["relay", "direct"])
def test_placement_changes_nothing(overlay, codec):
    keys = SMALL | {"compression": codec, "attack": "alie", "message-loss": 0.2}
    assert_same(run_on(2, **keys, overlay=overlay)[0], simulate(**keys))


@pytest.mark.parametrize("codec", ["int4", "sparse"])
def test_a_checkpoint_holds_the_neighbours_copies(codec):
    plan = make_plan(make_config(SMALL, {"compression": codec}))
    host = plan.host(plan.nodes)
    for _ in range(3):
        host.step({})
    again = plan.host(plan.nodes, type(saved := host.snapshot()).of(saved.arrays()))
    for node, packet in host.send().items():
        np.testing.assert_array_equal(again.send()[node], packet)
        assert not np.array_equal(packet, host.states[node]["w"])


def test_four_bits_learn_as_well_and_screening_still_matters():
    def run(**keys):
        keys = {"algorithm": "bridge-t", "byzantine": 2} | keys
        return simulate(nodes=12, topology="complete", rounds=150, **keys).summary

    exact, coded = run(), run(compression="int4")
    assert coded["accuracy"]["mean"] == pytest.approx(exact["accuracy"]["mean"], abs=0.005)
    assert exact["bytes_sent"] / coded["bytes_sent"] > 7
    assert run(compression="int4", algorithm="dgd")["accuracy"]["mean"] < 0.7


@pytest.mark.parametrize("keys", [{"topology": "server"}, {"max-delay": 1}, {"algorithm": "icwtm"}])
@pytest.mark.parametrize("codec", ["int8", "sparse"])
def test_it_is_refused_where_it_cannot_be_honoured(keys, codec):
    with pytest.raises(ConfigError, match="compression cannot be honoured"):
        simulate(compression=codec, **keys)


def test_devices_on_the_relay_refuse_it():
    with pytest.raises(ConfigError, match="compression needs overlay=direct"):
        DeviceSettings().own_plan(plan_without_data(make_config({"compression": "int8"})), 0)
