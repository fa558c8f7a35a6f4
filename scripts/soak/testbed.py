"""Real peers over mutual TLS, each in a network namespace, and the faults that befall them."""

import csv
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path

import psutil
from typer.testing import CliRunner

from bridge_flower.cli import app
from bridge_flower.devices.fleet.operator import Fleet
from bridge_flower.devices.monitoring.status import PeerStatus

COMMAND = str(Path(sys.executable).with_name("bridge-flower"))
PATIENCE = 180.0


class SoakError(Exception):
    """The fleet did not do what it should."""


def shell(line: str) -> None:
    subprocess.run(line.split(), check=True)


def command(*arguments: str) -> None:
    """In this process, since the peers would train all the while that another one starts."""
    if (done := CliRunner().invoke(app, arguments)).exit_code:
        raise SoakError(f"{' '.join(arguments[:2])} failed: {done.output}")


def address_of(node: str) -> str:
    return f"10.0.{int(node[1:]) // 200}.{int(node[1:]) % 200 + 2}:7000"


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise SoakError(f"After {PATIENCE:.0f} s, still waiting until {what}.")
        time.sleep(0.5)  # each look costs every peer a handshake


def conclude(figures: dict[str, object], limits: dict[str, float]) -> None:
    Path("figures.json").write_text(text := json.dumps(figures, indent=2))
    print(text)
    if missed := [key for key, limit in limits.items() if figures[key] > limit]:
        sys.exit(f"Failed: {', '.join(f'{key} is over {limits[key]}' for key in missed)}.")


class Testbed:
    """It works in the current folder, and needs network and mount namespaces of its own."""

    def __init__(self) -> None:
        self.peers: dict[str, psutil.Popen] = {}
        shell("mount -t tmpfs soak /run")  # where `ip` keeps its namespaces
        shell("ip link set lo up")
        for bridge in ("main", "apart"):
            shell(f"ip link add {bridge} up type bridge")
        shell("ip address add 10.0.0.1/16 dev main")

    def install(self, node: str) -> None:
        """Give a node a machine, with its folder of certificates."""
        shell(f"ip netns add {node}")
        shell(f"ip link add {node} master main up type veth peer name eth0 netns {node}")
        shell(f"ip -n {node} address add {address_of(node).split(':')[0]}/16 dev eth0")
        shell(f"ip -n {node} link set eth0 up")
        self.copy_certificates(node)
        Path(node, "disk").mkdir()
        shell(f"mount -t tmpfs -o size=16m disk {node}/disk")

    def copy_certificates(self, node: str) -> None:
        shutil.copytree(f"certs/node-{node}", f"{node}/certs", dirs_exist_ok=True)

    def start(self, node: str) -> None:
        flags = ["federation.toml", "--certs", f"{node}/certs", "--out", f"{node}/disk"]
        with Path(node, "log").open("ab") as log:
            self.peers[node] = psutil.Popen(
                ["ip", "netns", "exec", node, COMMAND, "peer", *flags], stdout=log, stderr=log
            )

    def kill(self, node: str) -> None:
        self.peers[node].kill()
        self.peers.pop(node).wait()

    def pause(self, node: str, paused: bool) -> None:
        self.peers[node].send_signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def partition(self, nodes: Collection[str], apart: bool) -> None:
        for node in nodes:
            shell(f"ip link set {node} master {'apart' if apart else 'main'}")

    def fill_disk(self, node: str, full: bool) -> None:
        filler = Path(node, "disk", "filler")
        if not full:
            filler.unlink()
            return
        subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=4k"], capture_output=True)

    def operator(self) -> Fleet:
        return Fleet.open(Path("federation.toml"), "certs")

    def status(self) -> dict[str, PeerStatus]:
        answers = self.operator().status().items()
        return {node: answer for node, answer in answers if isinstance(answer, PeerStatus)}

    def accuracies(self, node: str) -> dict[int, float]:
        """Return what the node has written, by round."""
        files = Path(node, "disk").glob("*/metrics.csv")
        lines = [line for file in files for line in file.read_text().split("\n")[:-1]]
        return {int(row["round"]): float(row["accuracy"]) for row in csv.DictReader(lines)}

    def megabytes(self, node: str) -> float:
        """Leave out the libraries' pages, which the kernel drops and reads again as it likes."""
        memory = self.peers[node].memory_info()
        return (memory.rss - memory.shared) / 1e6

    def round_of_roster(self, node: str, version: int) -> int | None:
        """Return the round in which the node's log says that a roster came into force."""
        found = re.search(rf"Round (\d+): roster {version} is", Path(node, "log").read_text())
        return int(found[1]) if found else None

    def check_alive(self) -> None:
        for node, peer in self.peers.items():
            if peer.poll() is not None:
                raise SoakError(f"Node {node} ended with {peer.returncode}. See its log.")
