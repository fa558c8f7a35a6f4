"""Peers in network namespaces: a bad network, a slow link, a large model, and a long run.

Needs Linux, root and iproute2. The namespaces have no route out, and are removed afterwards.
Usage: network_trials.py [rough] [slow] [large] [long] [thin] [flaky] [wire]
The last three need MNIST in the folder $BRIDGE_FLOWER_DATA.
"""

import fcntl
import heapq
import itertools
import json
import os
import random
import select
import struct
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import tomli_w

from bridge_flower.runtime.results.folder import RunFolder

COMMAND = str(Path(sys.executable).with_name("bridge-flower"))
TUNSETIFF, IFF_TUN_WITHOUT_INFO = 0x400454CA, 0x1001
LIMIT = 900
"""Seconds after which a trial is given up."""


class Network(threading.Thread):
    """A namespace for each node, joined by this thread, which can delay and lose their packets.

    The kernel's netem would do that, but not every kernel has it.
    """

    def __init__(self, nodes, stack, mtu=1500):
        super().__init__(daemon=True)
        self.delay = self.jitter = self.loss = 0
        self.island = set()
        self.spaces = [f"bf{os.getpid()}n{node}" for node in range(nodes)]
        self._over = threading.Event()
        self._devices = []
        for node, space in enumerate(self.spaces):
            ip("netns", "add", space)
            stack.callback(ip, "netns", "delete", space)
            self._devices.append(device := os.open("/dev/net/tun", os.O_RDWR))
            stack.callback(os.close, device)
            fcntl.ioctl(
                device, TUNSETIFF, struct.pack("16sH22x", space.encode(), IFF_TUN_WITHOUT_INFO)
            )
            ip("link", "set", "dev", space, "netns", space)
            ip("-n", space, "address", "add", f"10.77.0.{node + 1}/24", "dev", space)
            ip("-n", space, "link", "set", "dev", space, "mtu", str(mtu), "up")
        self.start()
        stack.callback(self.join)
        stack.callback(self._over.set)

    def run(self):
        rng, waiting, order = random.Random(0), [], itertools.count()
        while not self._over.is_set():
            pause = max(0, waiting[0][0] - time.monotonic()) if waiting else 0.1
            for device in select.select(self._devices, [], [], pause)[0]:
                packet = os.read(device, 65536)
                source, target = self._devices.index(device), packet[19] - 1
                ours = packet[0] >> 4 == 4 and 0 <= target < len(self._devices)
                parted = (source in self.island) != (target in self.island)
                if ours and not parted and rng.random() >= self.loss:
                    due = time.monotonic() + self.delay + rng.uniform(-self.jitter, self.jitter)
                    heapq.heappush(waiting, (due, next(order), target, packet))
            while waiting and waiting[0][0] <= time.monotonic():
                _, _, target, packet = heapq.heappop(waiting)
                os.write(self._devices[target], packet)


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@contextmanager
def federation(nodes, keys, flags=(), mtu=1500, rate="", finish=True):
    """Start peers with mutual TLS, and yield their network, processes and result folders."""
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        network = Network(nodes, stack, mtu)
        for space in network.spaces if rate else ():
            shape = f"tc -n {space} qdisc add dev {space} root tbf rate {rate} burst 32k latency 1s"
            subprocess.run(shape.split(), check=True)
        addresses = {str(node): f"10.77.0.{node + 1}:7000" for node in range(nodes)}
        shared = {"topology": "complete", **keys, "addresses": addresses}
        (home / "f.toml").write_text(tomli_w.dumps(shared))
        quietly = {"cwd": home, "stdout": subprocess.DEVNULL}
        subprocess.run([COMMAND, "certs", "c", "--nodes", str(nodes)], check=True, **quietly)
        peers = []
        for node, space in enumerate(network.spaces):
            peer = [COMMAND, "peer", "f.toml", "--certs", f"c/node-{node}", *flags]
            log = stack.enter_context((home / f"{node}.log").open("w"))
            peers.append(psutil.Popen(["ip", "netns", "exec", space, *peer], stderr=log, **quietly))
            stack.callback(lambda peer=peers[-1]: peer.poll() is None and peer.kill())
        yield network, peers, lambda node: RunFolder(next(home.glob(f"runs/*-{node}"), home))
        for node, peer in enumerate(peers if finish else ()):
            assert peer.wait(LIMIT) == 0, (home / f"{node}.log").read_text()


def watch(peers, done):
    deadline = time.monotonic() + LIMIT
    while not done():
        assert time.monotonic() < deadline
        assert not any(peer.poll() for peer in peers), "a peer failed"
        yield
        time.sleep(0.1)


def wait(peers, done):
    for _ in watch(peers, done):
        pass


def reached(folder):
    return max((row.round for row in folder.rows()), default=0)


def seven_peers(island):
    """Return the honest nodes' summaries. With an island, the network is bad, and parts once."""
    keys = {"b": 2, "byzantine": "[0]", "rounds": 200, "eval-every": 5}
    with federation(7, keys) as (network, peers, folder):
        if island:
            network.delay, network.jitter, network.loss = 0.050, 0.020, 0.05
            wait(peers, lambda: reached(folder(1)) >= 50)
            network.island = island
            time.sleep(10)
            network.island = set()
        wait(peers, lambda: all(folder(node).finished for node in range(7)))
        return [folder(node).summary() for node in range(1, 7)]


def rough():
    clean = None
    for label, island in [("clean", None), ("one node cut off", {6}), ("three cut off", {4, 5, 6})]:
        summaries = seven_peers(island)
        accuracies = [100 * summary["accuracy"]["mean"] for summary in summaries]
        clean = clean or np.mean(accuracies)
        print(
            f"{label}: mean accuracy {np.mean(accuracies):.1f}, worst {min(accuracies):.1f}, "
            f"{summaries[0]['seconds']:.0f} s, {sum(s['missing'] for s in summaries)} missing"
        )
        assert abs(np.mean(accuracies) - clean) <= 1


@contextmanager
def data_for(parameters):
    """Yield the flags that give a peer's linear model of ten classes about so many parameters."""
    with tempfile.NamedTemporaryFile(suffix=".npz") as data:
        x = np.random.default_rng(0).integers(0, 256, (2, parameters // 10), np.uint8)
        np.savez(data.name, x=x, y=[0, 1])
        yield ["--data", data.name]


def slow():
    """The first vector goes whole, so the rounds from the second on are timed."""
    keys = {"algorithm": "bridge-m", "b": 0, "learning-rate": 1e-6, "eval-every": 1, "rounds": 13}
    for compression in ("none", "float16", "int8", "int4"):
        keys |= {"compression": compression, "round-grace": 60}
        with data_for(10**6) as flags, federation(2, keys, flags, rate="10mbit") as running:
            _, peers, folder = running
            marks = []
            for round in (2, 12):
                wait(peers, lambda round=round, folder=folder: reached(folder(0)) >= round)
                marks.append(time.monotonic())
            assert folder(0).rows()[-1].missing == 0
        print(f"slow, {compression}: {(marks[1] - marks[0]) / 10:.2f} s a round", flush=True)


def on_mnist(compression, rounds):
    """Four peers, each with three neighbours and unlike data."""
    keys = {"dataset": "mnist", "model": "mlp", "learning-rate": 0.1, "partition": "dirichlet"}
    keys |= {"dirichlet-alpha": 0.1, "b": 1, "byzantine": 0, "seed": 7, "eval-every": 5}
    keys |= {"compression": compression, "rounds": rounds, "round-grace": 60, "round-timeout": 120}
    return 4, keys | {"join-timeout": 600}, ["--data-dir", os.environ["BRIDGE_FLOWER_DATA"]]


def bytes_sent(network):
    """Return all that the peers have sent, with the headers of IP, TCP, TLS and gRPC."""
    lines = (["ip", "-n", space, "-j", "-s", "link", "show", space] for space in network.spaces)
    shown = (json.loads(subprocess.check_output(line)) for line in lines)
    return sum(device["stats64"]["tx"]["bytes"] for [device] in shown)


def thin():
    """Time the peers from their first round to some mean accuracies, at 1 Mbit/s each."""
    for compression in ("sparse", "int4"):
        with federation(*on_mnist(compression, 1000), rate="1mbit", finish=False) as running:
            time_to_goals(compression, *running)


def time_to_goals(label, network, peers, folder):
    def accuracy():
        return np.mean([folder(node).rows()[-1].accuracy for node in range(4)])

    wait(peers, lambda: all(has_begun(folder, node) for node in range(4)))
    began = time.monotonic()
    for goal in (0.7, 0.75, 0.8):
        wait(peers, lambda goal=goal: accuracy() >= goal)
        print(
            f"thin, {label}: {goal:.0%} after {time.monotonic() - began:.1f} s, in round "
            f"{reached(folder(0))}, with {bytes_sent(network) / 1e6:.2f} MB sent",
            flush=True,
        )


def has_begun(folder, node):
    with suppress(StopIteration):
        return bool(folder(node).rows())


def flaky():
    """Count the bytes on links that hold, and on links that are all reset every five rounds."""
    with federation(*on_mnist("sparse", 100)) as (network, peers, folder):
        wait(peers, lambda: all(has_begun(folder, node) for node in range(4)))
        marks = [0]
        for round in range(5, 101, 5):
            wait(peers, lambda round=round: reached(folder(0)) >= round)
            for space in network.spaces if 50 <= round < 100 else ():
                subprocess.run(["ss", "-N", space, "-K", "-t"], check=True, capture_output=True)
            marks += [bytes_sent(network)] * (round % 50 == 0)
    steady, broken = np.diff(marks) / 50 / 12
    print(
        f"flaky: {steady:.0f} bytes a round on a link that holds, {broken:.0f} on one that breaks"
    )


def wire():
    """Count all the bytes of a whole run, from the first handshake to the last goodbye."""
    sent = {}
    for compression in ("none", "sparse"):
        with federation(*on_mnist(compression, 400)) as (network, peers, folder):
            wait(peers, lambda: all(peer.poll() == 0 for peer in peers))
            sent[compression] = size = bytes_sent(network)
            accuracy = np.mean([folder(node).rows()[-1].accuracy for node in range(4)])
        print(
            f"wire, {compression}: {size / 1e6:.2f} MB, {sent['none'] / size:.1f} times fewer, "
            f"accuracy {accuracy:.1%}",
            flush=True,
        )


def large():
    keys = {"algorithm": "bridge-m", "b": 0, "byzantine": 0, "rounds": 3, "learning-rate": 1e-8}
    with data_for(150_000_000) as flags:  # 600 MB of float32
        keys |= {"round-timeout": 300, "eval-every": 3}
        with federation(2, keys, flags, mtu=65000) as (_, peers, folder):
            peak = 0
            for _ in watch(peers, lambda: folder(0).finished and folder(1).finished):
                with suppress(psutil.Error):
                    peak = max(peak, peers[0].memory_info().rss)
            summary = folder(0).summary()
    print(
        f"large: {summary['bytes_sent'] / 3e6:.0f} MB each way in each round, "
        f"{summary['seconds'] / 3:.1f} s a round, peak memory {peak / 1e6:.0f} MB"
    )
    assert summary["missing"] == summary["dropped"] == 0


def long():
    keys = {"b": 1, "byzantine": "[0]", "rounds": 3100, "eval-every": 100}
    with federation(5, keys) as (_, peers, folder):
        memory = {}
        for round in (200, 1000, 2000, 3000):
            wait(peers, lambda round=round: reached(folder(1)) >= round)
            memory[round] = max(peer.memory_info().rss for peer in peers) / 1e6
    print("long: " + ", ".join(f"{size:.1f} MB at round {round}" for round, size in memory.items()))
    assert memory[3000] < memory[200] + 3


if __name__ == "__main__":
    trials = {trial.__name__: trial for trial in (rough, slow, large, long, thin, flaky, wire)}
    for name in sys.argv[1:] or trials:
        trials[name]()
