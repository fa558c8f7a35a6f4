"""Train peers on loopback while their data drifts and gains a class, and one of them attacks.

    python scripts/soak/drifting.py --days 16 --out drifting

On each day, every peer gets a file of noisy digits. They slide sideways as the days pass, and the
nines begin halfway. It exits with 1 if a figure misses its limit, as under `--algorithm dgd`.
"""

import argparse
import json
import os
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from testbed import COMMAND, SoakError, Testbed, command, conclude, wait_until

from bridge_flower import simulate
from bridge_flower.data.datasets import load_dataset
from bridge_flower.devices.monitoring.status import PeerStatus
from bridge_flower.lab.watch.survey import Survey

NODES, BYZANTINE = [f"n{number}" for number in range(5)], "n4"
HONEST = NODES[:-1]
KEYS = {"topology": "complete", "b": 1, "model": "softmax", "attack": "gaussian"}
ROWS, TEST_ROWS = 500, 1000
HEADER = ",".join([*(f"p{pixel}" for pixel in range(64)), "label"]) + "\n"
LIMITS = {"gap_points": 3, "memory_growth_mb": 10, "honest_suspects": 0, "drifts_missed": 0}


class Loopback(Testbed):
    def __init__(self, algorithm: str, seed: int, window: int, interval: float) -> None:
        self.peers, self._window = {}, window
        with ExitStack() as stack:
            taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in NODES]
            ports = [each.getsockname()[1] for each in taken]
        keys = KEYS | {"algorithm": algorithm, "seed": seed, "byzantine": BYZANTINE}
        keys |= {"data-schema": "schema.json", "rounds": "unlimited", "when-short": "wait"}
        keys |= {"eval-every": 20, "round-grace": 5, "round-interval": interval}
        lines = [*(f"{key} = {json.dumps(value)}" for key, value in keys.items()), "[addresses]"]
        lines += (f'{node} = "127.0.0.1:{port}"' for node, port in zip(NODES, ports, strict=True))
        Path("federation.toml").write_text("\n".join(lines) + "\n")
        command("certs", "certs", *NODES)

    def start(self, node: str) -> None:
        flags = ["--certs", f"certs/node-{node}", "--data", node, "--window", str(self._window)]
        with Path(f"{node}.log").open("ab") as log:
            line = [COMMAND, "peer", "federation.toml", *flags]
            self.peers[node] = psutil.Popen(line, stdout=log, stderr=log)

    def wait_for_all(self, what: str, holds) -> dict[str, PeerStatus]:
        said: dict[str, PeerStatus] = {}

        def all_hold() -> bool:
            self.check_alive()
            said.update(self.status())
            return len(said) == len(NODES) and all(map(holds, said.values()))

        wait_until(all_hold, what)
        return said

    def train(self, rounds: int) -> dict[str, PeerStatus]:
        end = max(each.round for each in self.status().values()) + rounds
        return self.wait_for_all(f"round {end}", lambda each: each.round >= end)


class Days:
    """Each node has writers of its own, and the test samples are by others still."""

    def __init__(self, seed: int) -> None:
        self._digits, self._rng = load_dataset("digits"), np.random.default_rng(seed)
        self._shares = np.array_split(self._rng.permutation(len(self._digits.train)), len(NODES))

    def write(self, day: int, slide: float, classes: int) -> None:
        train, test = self._digits.train, self._digits.test
        tested = self._table(test, np.arange(len(test)), TEST_ROWS, slide, classes)
        for node, share in zip(NODES, self._shares, strict=True):
            Path(node).mkdir(exist_ok=True)
            Path(node, "test.csv").write_text(tested)
            Path(node, f"{day}.csv").write_text(self._table(train, share, ROWS, slide, classes))

    def _table(self, samples, share, count: int, slide: float, classes: int) -> str:
        x, y = samples.take(self._rng.choice(share[samples.labels[share] < classes], count))
        x = x.reshape(-1, 8, 8)
        x = (1 - slide) * x + slide * np.roll(x, 1, axis=2) + self._rng.normal(0, 0.1, x.shape)
        rows = zip(x.reshape(count, -1).round(3).tolist(), y.tolist(), strict=True)
        return HEADER + "".join(f"{','.join(map(str, row))},{label}\n" for row, label in rows)


def fresh_accuracy(days: range, seed: int) -> float:
    """Simulate `robust` from the start, on the files of the last days and a schema of theirs."""
    Path("final").mkdir()
    Path("final/test.csv").write_text(Path(NODES[0], "test.csv").read_text())
    for node in NODES:
        texts = (Path(node, f"{day}.csv").read_text().removeprefix(HEADER) for day in days)
        Path("final", f"{node}.csv").write_text(HEADER + "".join(texts))
    keys = KEYS | {"byzantine": [NODES.index(BYZANTINE)], "seed": seed, "rounds": 1000}
    return simulate(dataset="final", **keys).summary["accuracy"]["mean"]


def soak(days: int, rounds: int, seed: int, algorithm: str, stack: ExitStack) -> dict[str, object]:
    kept, data = max(1, days // 8), Days(seed)  # the days in a window, which drift no more
    moving, halfway = days + 1 - kept, (days + 1) // 2
    data.write(0, 0, 9)
    command("schema", *NODES, "--out", "schema.json")
    # A single day is mostly waiting for files to be read, which quick rounds would only hold up.
    bed = Loopback(algorithm, seed, kept * ROWS, 0.2 if days == 1 else 0)
    for node in NODES:
        bed.start(node)
        stack.callback(bed.kill, node)
    bed.wait_for_all("the peers have begun", lambda each: each.round >= rounds // 2)
    began, memory, suspects = time.monotonic(), list[list[float]](), list[list[str]]()
    for day in range(1, days + 1):
        now = time.time()
        data.write(day, min(day, moving) / max(moving, 3), 9 + (day >= halfway))
        if day == halfway:
            bed.wait_for_all("the peers tell of the new class", lambda each: each.data.lacking)
            command("fleet", "grow", "federation.toml", NODES[0])
        bed.wait_for_all(
            f"the peers have day {day}",
            lambda each, now=now: each.data.newest > now and not each.data.lacking,
        )
        said = bed.train(rounds)
        memory.append([bed.megabytes(node) for node in NODES])
        suspects.append([peer.name for peer in Survey.take(bed.operator()).peers if peer.suspect])
        accuracy = median(said[node].accuracy for node in HONEST)
        print(f"Day {day}, round {said[NODES[0]].round}: {accuracy:.1%}", *suspects[-1], flush=True)
    stack.close()
    minutes, settled = (time.monotonic() - began) / 60, memory[max(kept - 1, days // 4)]
    fresh = fresh_accuracy(range(moving, days + 1), seed)
    return {
        "minutes": minutes,
        "rounds": said[NODES[0]].round,
        "accuracy": accuracy,
        "fresh_accuracy": fresh,
        "gap_points": 100 * (fresh - min(said[node].accuracy for node in HONEST)),
        "memory_mb": " ".join(f"{sample[0]:.1f}" for sample in memory),
        "memory_growth_mb": float(np.max(np.subtract(memory[-1], settled))),
        "honest_suspects": len(set(suspects[-1]) - {BYZANTINE}),
        "days_with_honest_suspects": sum(bool(set(each) - {BYZANTINE}) for each in suspects),
        "days_with_the_attacker_suspected": sum(BYZANTINE in each for each in suspects),
        "drifts_missed": sum(not each.data.drift for each in said.values()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--days", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=100, help="the least on each day")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--algorithm", default="robust")
    parser.add_argument("--out", type=Path, default=Path("drifting"), help="a new folder")
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    os.chdir(options.out)
    os.environ["OMP_NUM_THREADS"] = "1"
    try:
        with ExitStack() as stack:
            figures = soak(options.days, options.rounds, options.seed, options.algorithm, stack)
    except SoakError as error:
        sys.exit(f"Failed: {error}")
    conclude(figures, LIMITS)


if __name__ == "__main__":
    main()
