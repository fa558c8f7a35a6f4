"""Peers that release 0cf33df began finish under today's command, which speaks as it did."""

import json
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import pytest
from processes import COMMAND
from release_0cf33df import (
    NODES,
    STORED,
    WIRE,
    addresses_fixture,  # noqa: F401
    assert_ends_as,
    stored_fixture,  # noqa: F401
)
from stored_files import (
    assert_went_on,
    mark,
)


@contextmanager
def peer(node, prefix=""):
    """Run a peer during the block, and then check that it finishes its stored run."""
    [folder] = Path(out := f"{prefix}peers").glob(f"*-node-{node}")
    if not prefix:
        mark(folder)
    flags = ["--certs", f"certs/node-{node}", "--data", f"data/{node}.npz", "--out", out]
    with subprocess.Popen([COMMAND, "peer", f"{prefix}federation.toml", *flags]) as process:
        try:
            yield
            assert process.wait(120) == 0
        finally:
            process.kill()
    if prefix:
        assert_went_on(folder, STORED / folder, "robust-v1", 4)
    else:
        assert_ends_as(folder, f"{out}/{node}", marked=True)


@pytest.mark.usefixtures("addresses")
def test_interrupted_peers_finish_with_stored_and_renewed_certificates(cli):
    shutil.rmtree("certs/node-3")
    cli("certs", "certs", "3")
    with ExitStack() as stack:
        for node in NODES:
            stack.enter_context(peer(node))


@pytest.mark.usefixtures("addresses")
def test_peers_of_a_removed_method_finish_under_its_successor_with_their_unchanged_file():
    with ExitStack() as stack:
        for node in NODES:
            stack.enter_context(peer(node, "robust-"))


def pem(node, name):
    return Path("certs", f"node-{node}", f"{name}.pem").read_bytes()


@contextmanager
def replaying(node, address, start):
    """Once `start` is set, answer each recorded request as the released peer did."""
    answers = dict(zip(WIRE["requests"], WIRE["answers"][node], strict=True))

    def fetch(requests, context):
        start.wait(120)
        for request in requests:
            yield bytes.fromhex(answers[request.hex()])

    def greet(requests, context):
        """With only the fields that d60b4b4 has. Its packets have the recorded bytes."""
        fields = {"run": WIRE["requests"][0][2:34], "round": 10, "roster": 0, "time": time.time()}
        yield json.dumps(fields | {"settings": {}, "waits": []}).encode()

    served = {"Fetch": fetch, "Greet": greet}
    methods = {name: grpc.stream_stream_rpc_method_handler(each) for name, each in served.items()}
    handler = grpc.method_handlers_generic_handler("bridge.Peer", methods)
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    pairs = [(pem(node, "key"), pem(node, "cert"))]
    server.add_secure_port(address, grpc.ssl_server_credentials(pairs, pem(node, "ca"), True))
    server.start()
    try:
        yield
    finally:
        start.set()
        server.stop(None).wait()


def ask_node_0(address, caller, request):
    tls = grpc.ssl_channel_credentials(*(pem(caller, name) for name in ("ca", "key", "cert")))
    options = [
        ("grpc.ssl_target_name_override", WIRE["host names"]["0"]),
        ("grpc.enable_http_proxy", 0),
        ("grpc.max_reconnect_backoff_ms", 200),
    ]
    with grpc.secure_channel(address, tls, options) as channel:
        fetch = channel.stream_stream("/bridge.Peer/Fetch")
        [answer] = fetch(iter([bytes.fromhex(request)]), timeout=60, wait_for_ready=True)
    return answer.hex()


def test_a_peer_exchanges_the_same_bytes_with_recordings_of_released_peers(addresses):
    start, neighbours = threading.Event(), NODES[1:]
    with ExitStack() as stack:
        for node in neighbours:
            stack.enter_context(replaying(node, addresses[node], start))
        stack.enter_context(peer("0"))
        # Until it hears its neighbours it offers its checkpoint, which is exact on any processor.
        assert ask_node_0(addresses["0"], "1", WIRE["requests"][0]) == WIRE["answers"]["0"][0]
        start.set()
        for node in neighbours:  # it stays until each has its last vector
            ask_node_0(addresses["0"], node, WIRE["requests"][-1])
