"""Hosts on threads, joined by the direct overlay over real TLS on loopback."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from processes import free_ports

from bridge_flower.common import Clock
from bridge_flower.devices.direct.overlay import DirectOverlay
from bridge_flower.devices.direct.own_end import Endpoint
from bridge_flower.devices.direct.protocol.transport import Route, call, serve
from bridge_flower.devices.direct.serving.control import Greeting
from bridge_flower.devices.direct.wiring import WaitPolicy, run_id, wire_up
from bridge_flower.devices.trust.authority import Authority
from bridge_flower.devices.trust.identity import tls_name
from bridge_flower.runtime.loop import run_rounds
from bridge_flower.runtime.results.recorder import Intervals, Recorder
from bridge_flower.topology.graph import Topology

RUN = run_id("test")
SIZE = 1000


class FakeHost:
    """A host that sends (its node, its round, ...), and notes what it hears."""

    def __init__(self, node, work=lambda round: None, size=SIZE):
        self.node, self.work, self.size = node, work, size
        self.clock, self.heard = Clock(), {}

    def send(self):
        return {self.node: np.resize(np.float32([self.node, self.clock.round]), self.size)}

    def step(self, remote):
        self.heard[self.clock.round] = {
            sender: int(w[1]) for sender, w in remote.items() if w is not None
        }
        self.work(self.clock.round)
        self.clock = Clock(self.clock.round + 1)


class Network:
    def __init__(self, graph, stack, rounds=20, **policy):
        self.stack, self.rounds, self.authority = stack, rounds, Authority.new()
        self.addresses = [f"127.0.0.1:{port}" for port in free_ports(len(graph))]
        # So long that a test which waited them out in every round would never end.
        policy = replace(WaitPolicy(1, 30, 30, 60, 0, lockstep=False), **policy)
        placement = [[node] for node in range(len(graph))]
        self.wirings = wire_up("test", Topology.of(graph), placement, self.addresses, policy)
        self.pool = stack.enter_context(ThreadPoolExecutor(len(graph) + 4))

    def open(self, node, size=SIZE, progress=dict):
        endpoint = Endpoint(self.addresses[node], self.authority.node(str(node)))
        return DirectOverlay(self.wirings[node], endpoint, 4 * size, self.rounds, progress)

    def start(self, node, host, joined=False):
        def train():
            overlay = self.open(node, host.send()[node].size)
            if joined:
                overlay.join = lambda host: None
            run_rounds(host, overlay, Recorder(Intervals(self.rounds)))
            return host

        return self.pool.submit(train)

    def train(self, nodes, **options):
        futures = [self.start(node, FakeHost(node), **options) for node in nodes]
        return [future.result(120) for future in futures]

    def impersonate(self, node, fetch, credentials=None):
        """Answer at a node's address with a hostile `fetch`."""
        credentials = credentials or self.authority.node(str(node))
        methods = {"Fetch": fetch, "Greet": greeting_of(self.rounds)}
        self.stack.callback(serve(self.addresses[node], credentials, methods, 9).stop, None)

    def ask(self, node, credentials, request, claim="1", method="Fetch"):
        with Route(self.addresses[node], tls_name(str(node)), credentials).channel() as channel:
            return next(call(channel, method, iter([request]), tls_name(claim), timeout=30))


def greeting_of(round, **changes):
    fields = {"run": RUN.hex(), "round": round, "roster": 0, "time": time.time()}
    text = Greeting(**fields | changes, settings={}, waits=[]).model_dump_json()
    return lambda requests, context: iter([text.encode()])


def pose_as(net, node, **methods):
    server = serve(net.addresses[node], net.authority.node(str(node)), methods, 9)
    net.stack.callback(server.stop, None)
