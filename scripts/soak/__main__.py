"""Train a fleet of peers while they are killed, paused, cut off, added, removed and re-keyed.

    python scripts/soak --minutes 20 --seed 0 --out soak

It needs Linux with `ip` and `unshare`. All its traffic stays in network namespaces of its own.
It exits with 1 if a figure misses its limit. With `--minutes 0`, each event happens once.
"""

import argparse
import json
import os
import random
import sys
import time
from collections import Counter
from itertools import accumulate
from pathlib import Path
from statistics import median

from events import BYZANTINE, FEWEST, LONG_LIVED, Events
from testbed import SoakError, Testbed, address_of, command, conclude

EVENTS = ("add", "kill", "pause", "partition", "fill_disk", "rotate", "remove")
CONVERGED = 80
"""The round from which accuracy may no longer fall."""
LIMITS = {
    "fall_points": 3,
    "newcomer_gap_points": 2,
    "revocation_rounds": 3,
    "memory_growth_mb": 10,
}
_INSIDE = "BRIDGE_FLOWER_SOAK"
_UNSHARE = "unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc"


def write_federation(algorithm: str, seed: int, interval: float) -> list[str]:
    """Each node hears the three before it and the three after it, on a ring."""
    nodes = [f"n{number}" for number in range(FEWEST)]
    edges = [[node, nodes[at - step]] for at, node in enumerate(nodes) for step in (1, 2, 3)]
    keys = {
        **{"run": "soak", "algorithm": algorithm, "b": 1, "seed": seed, "edges": edges},
        **{"byzantine": BYZANTINE, "attack": "gaussian", "detect": "rank"},
        **{"dataset": "digits", "partition": "dirichlet", "rounds": "unlimited"},
        **{"eval-every": 1, "checkpoint-every": 10, "when-short": "wait"},
        **{"round-interval": interval, "round-grace": 0.5, "round-timeout": 2},
    }
    lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    lines += ["[addresses]", *(f'{node} = "{address_of(node)}"' for node in nodes)]
    Path("federation.toml").write_text("\n".join(lines) + "\n")
    command("certs", "certs", *nodes)
    return nodes


def soak(minutes: float, seed: int, algorithm: str) -> dict[str, object]:
    bed, rng = Testbed(), random.Random(seed)
    # The short form mostly waits for peers to start, and quick rounds would only hold them up.
    founders = write_federation(algorithm, seed, 0.2 if minutes else 0.4)
    # One run compiles the rule's kernels, which every peer would otherwise do at the same time.
    command("run", f"algorithm={algorithm}", "detect=rank", "rounds=2", "--in-process")
    for node in founders:
        bed.install(node)
        bed.start(node)
    events = Events(bed, rng, longest=45 if minutes else 3)
    round, began = events.settle(CONVERGED), time.monotonic()
    happened, memory = Counter[str](), list[list[float]]()
    while not happened or time.monotonic() < began + 60 * minutes:
        for event in rng.sample(EVENTS, len(EVENTS)) if minutes else EVENTS:
            print(f"{time.monotonic() - began:5.0f} s, round {round}: {event}", flush=True)
            getattr(events, event)()
            round = events.settle(round + 5)
            happened[event] += 1
            memory.append([bed.megabytes(node) for node in LONG_LIVED])

    honest = [node for node in founders + events.newcomers if node != BYZANTINE]
    curves = {node: bed.accuracies(node) for node in honest}
    settled = memory[len(memory) // 4]  # by then, each kind of event has made its threads
    return {
        "minutes": (time.monotonic() - began) / 60,
        "rounds": round,
        "events": dict(happened),
        "accuracy": median(curves[node][max(curves[node])] for node in honest),
        "memory_mb": " ".join(f"{sample[0]:.1f}" for sample in memory),
        "fall_points": 100 * max(map(greatest_fall, curves.values())),
        "newcomer_gap_points": 100 * max(newcomer_gap(node, curves) for node in events.newcomers),
        "revocation_rounds": max(events.revocation_rounds),
        "memory_growth_mb": max(
            end - start for start, end in zip(settled, memory[-1], strict=True)
        ),
    }


def greatest_fall(curve: dict[int, float]) -> float:
    """Return how far accuracy ever lay below the best that it had reached since convergence."""
    later = [accuracy for round, accuracy in sorted(curve.items()) if round >= CONVERGED]
    return max(best - now for best, now in zip(accumulate(later, max), later, strict=True))


def newcomer_gap(node: str, curves: dict[str, dict[int, float]]) -> float:
    """Return how far it is below the others' median, in its fifth round."""
    round = sorted(curves[node])[5]
    others = [curve[round] for name, curve in curves.items() if name != node and round in curve]
    return median(others) - curves[node][round]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--algorithm", default="robust")
    parser.add_argument("--out", type=Path, default=Path("soak"), help="a new folder for the logs")
    options = parser.parse_args()
    if _INSIDE not in os.environ:
        line = [*_UNSHARE.split(), sys.executable, *sys.argv]
        os.execvpe(line[0], line, os.environ | {_INSIDE: "1", "OMP_NUM_THREADS": "1"})
    options.out.mkdir(parents=True)
    os.chdir(options.out)
    try:
        figures = soak(options.minutes, options.seed, options.algorithm)
    except SoakError as error:
        sys.exit(f"Failed: {error}")
    conclude(figures, LIMITS)


if __name__ == "__main__":
    main()
