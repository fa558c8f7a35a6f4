"""Measure the peak memory of real peers, on Linux, for the table in docs/results.md.

    python scripts/peer_memory.py LIBRARY MEGABYTES NEIGHBOURS ALGORITHM

LIBRARY is `numpy` for the linear model, or `torch` for a module with one hidden layer. The peers
form a complete graph on loopback, and train for 6 rounds on a few random samples each.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

COMMAND = str(Path(sys.executable).with_name("bridge-flower"))
CLASSES, INPUTS, SAMPLES = 100, 1000, 8
MODULE = """from torch import nn
def model():
    return nn.Sequential(nn.Linear({0}, {1}), nn.ReLU(), nn.Linear({1}, {2}))
"""


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def peaks(library: str, megabytes: float, neighbours: int, algorithm: str) -> list[float]:
    """Return each peer's peak resident memory in MB. The files go to the working directory."""
    nodes, parameters = neighbours + 1, int(megabytes * 1e6 / 4)
    lines = ['run = "memory"', 'topology = "complete"', f'algorithm = "{algorithm}"', "b = 1"]
    lines += ["rounds = 6", "checkpoint-every = 3", "round-grace = 60", "learning-rate = 1e-5"]
    lines += [f"classes = {CLASSES}"]
    features = {"numpy": parameters // CLASSES, "torch": INPUTS}[library]
    if library == "torch":
        hidden = parameters // (INPUTS + CLASSES)
        Path("module.py").write_text(MODULE.format(INPUTS, hidden, CLASSES))
        lines.append('task = "module:model"')
    addresses = [f'{node} = "127.0.0.1:{port}"' for node, port in enumerate(free_ports(nodes))]
    Path("federation.toml").write_text("\n".join([*lines, "[addresses]", *addresses]))
    subprocess.run([COMMAND, "certs", "certs", "--nodes", str(nodes)], check=True, stdout=2)

    rng, peers = np.random.default_rng(0), []
    for node in range(nodes):
        x = rng.standard_normal((SAMPLES, features), np.float32)
        np.savez(f"{node}.npz", x=x, y=rng.integers(CLASSES, size=SAMPLES))
        own = ["--certs", f"certs/node-{node}", "--data", f"{node}.npz"]
        peers.append(subprocess.Popen([COMMAND, "peer", "federation.toml", *own], stdout=2))
    ends = [os.wait4(peer.pid, 0) for peer in peers]
    if any(status for _, status, _ in ends):
        sys.exit("A peer failed.")
    return sorted(usage.ru_maxrss * 1024 / 1e6 for _, _, usage in ends)


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        found = peaks(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    print(*sys.argv[1:], f"peak {found[0]:.0f} to {found[-1]:.0f} MB")
