"""Measure the tables of docs/robust.md on MNIST. It takes about two core-hours.

    python scripts/defence_table.py DATA_DIR RESULTS.jsonl

Run it from the repository's root. Each finished run is added to the file, and is not repeated.
"""

import json
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from bridge_flower import simulate
from bridge_flower.attacks import ATTACKS

TAILORED = [f"simulations.tailored:{name}" for name in ("sidestep", "graft", "rotate", "starve")]
HARD = ["none", "sign-flip", "shrink", "dissensus", "mimic", "pull"]


class Cell(NamedTuple):
    algorithm: str
    partition: str
    attack: str
    seed: int = 0


def accuracy(cell: Cell, data_dir: str) -> tuple[float, float | None]:
    faulty = 0 if cell.attack == "none" else 4
    keys = {"dataset": "mnist", "rounds": 1500, "eval_every": 1500, "checkpoint_every": 0, "b": 4}
    with TemporaryDirectory() as out, threadpool_limits(1):
        result = simulate(**keys, **cell._asdict(), byzantine=faulty, data_dir=data_dir, out=out)
    return result.summary["accuracy"]["mean"], result.summary.get("backdoor_success")


def measure(cells: list[Cell], data_dir: str, file: Path) -> dict[Cell, float]:
    def done() -> dict[Cell, float]:
        lines = map(json.loads, file.read_text().splitlines())
        return {Cell(*line["cell"]): line["accuracy"] for line in lines}

    file.touch()
    with ProcessPoolExecutor() as pool:
        known = done()
        runs = {pool.submit(accuracy, cell, data_dir): cell for cell in cells if cell not in known}
        for run in as_completed(runs):
            line = dict(zip(["accuracy", "backdoor"], run.result(), strict=True))
            with file.open("a") as output:
                print(json.dumps({"cell": runs[run], **line}), file=output)
    return done()


def main(data_dir: str, file: Path) -> None:
    partitions = ["one-class", "iid"]
    ours = [Cell("robust", partition, attack) for partition in partitions for attack in ATTACKS]
    found = measure(ours, data_dir, file)
    more = []
    for partition in partitions:
        worst = sorted((cell for cell in ours if cell.partition == partition), key=found.get)[:2]
        more += [cell._replace(seed=seed) for cell in worst for seed in (1, 2)]
    more += [Cell("robust", "one-class", attack) for attack in TAILORED]
    more += [Cell("robust", "iid", attack) for attack in TAILORED[:2]]
    more += [Cell("ios", "one-class", attack) for attack in HARD + TAILORED]
    more += [Cell("bridge-t", "one-class", attack) for attack in HARD]

    rows = defaultdict(lambda: defaultdict(list))
    for cell, value in sorted(measure(more, data_dir, file).items()):
        rows[cell.attack][cell.algorithm, cell.partition].append(f"{100 * value:.1f}")
    columns = [("robust", "iid"), *((name, "one-class") for name in ("robust", "ios", "bridge-t"))]
    for attack in [*ATTACKS, *TAILORED]:
        entries = [", ".join(rows[attack][column]) for column in columns]
        print(f"| `{attack.rpartition(':')[2]}` | {' | '.join(entries)} |")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
