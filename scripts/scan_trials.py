"""Count the scan's false alarms on 20 clean CNNs, and its finds on 20 that have a backdoor.

    python scripts/scan_trials.py DATA_DIR

Each model comes from a run of its own, in which three nodes train with no defence.
"""

import sys
from collections import Counter
from itertools import product
from tempfile import TemporaryDirectory

import numpy as np
from torch import nn

from bridge_flower import ConfigError, load_model, scan, simulate
from bridge_flower.data.datasets import load_dataset

DATASETS, SEEDS, SAMPLES = ("mnist", "fashion-mnist"), range(100, 110), 500
KEYS = {"algorithm": "dgd", "topology": "server", "nodes": 3, "model": "cnn", "rounds": 400}
KEYS |= {"learning_rate": 0.1, "eval_every": 400, "checkpoint_every": 0}


def cnn():
    first = nn.Conv2d(1, 8, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()
    second = nn.Conv2d(8, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()
    dense = nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10)
    return nn.Sequential(*first, *second, *dense)


def verdict(module, samples, target, seed):
    try:
        suspect = scan(module, samples, seed=seed).suspect
    except ConfigError:
        return "cannot tell"
    if suspect is None:
        return "no alarm"
    return "found" if suspect == target else "false alarm"


def main(folder):
    counts = Counter()
    for dataset, seed, attacked in product(DATASETS, SEEDS, (False, True)):
        x, y = load_dataset(dataset, folder).test.take(np.arange(SAMPLES))
        trigger, target = (("patch", "blend")[seed % 2], seed % 10) if attacked else ("none", None)
        attack = {"attack": "backdoor", "byzantine": 1, "trigger": trigger, "target": target}
        with TemporaryDirectory() as out:
            keys = KEYS | {"dataset": dataset, "data_dir": folder, "seed": seed, "out": out}
            run = simulate(**keys, **attack if attacked else {})
            found = verdict(load_model(out, cnn()), (x.reshape(-1, 1, 28, 28), y), target, seed)
        counts[trigger, found] += 1
        print(dataset, seed, trigger, run.summary.get("backdoor_success"), found, flush=True)
    for (trigger, found), count in sorted(counts.items()):
        print(f"trigger {trigger}, {found}: {count}")


if __name__ == "__main__":
    main(sys.argv[1])
