"""The tables of docs/results.md on weights and on detection. It takes about two minutes.

Ten nodes train softmax regression on scikit-learn's digits, and a `Screened(FedAvg())` aggregates.
Usage: server_trials.py [weights] [detection]
"""

import logging
import sys
import time

import numpy as np
from flwr.app import ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from bridge_flower import Screened
from bridge_flower.rules import GeometricMedian, Median, TrimmedMean

ROUNDS, SEEDS = 30, range(5)
X, X_TEST, Y, Y_TEST = train_test_split(
    *load_digits(return_X_y=True), test_size=397, random_state=0
)
X, X_TEST = (np.column_stack([x / 16, np.ones(len(x))]) for x in (X, X_TEST))

EQUAL = [140] * 10
SIZES = {
    "5 large": [5] * 5 + [275] * 5,
    "2 large": [5] * 8 + [680] * 2,
}
ATTACKS = {
    "none": None,
    "gaussian": lambda honest, rng: rng.normal(0, 10, honest[0].shape),
    "sign-flip": lambda honest, rng: -honest.mean(axis=0),
    "alie": lambda honest, rng: honest.mean(axis=0) - 1.5 * honest.std(axis=0),
    "nan": lambda honest, rng: np.full_like(honest[0], np.nan),
}


def epoch(w, rows, rng):
    for batch in np.array_split(rng.permutation(rows), max(1, len(rows) // 10)):
        errors = softmax(X[batch] @ w, axis=1) - np.eye(10)[Y[batch]]
        w = w - 0.1 * X[batch].T @ errors / len(batch)
    return w


def reply(node, w, examples):
    records = {"arrays": ArrayRecord([w]), "metrics": MetricRecord({"num-examples": examples})}
    metadata = Metadata(1, "", node, 1, str(node), "", time.time(), 3600, "train")
    return Message(content=RecordDict(records), metadata=metadata)


def accuracy(strategy, sizes, attack, attackers, seed):
    """Train, while the first nodes attack and claim a billion examples each."""
    rng = np.random.default_rng(seed)
    parts = np.split(rng.permutation(len(X)), np.cumsum(sizes)[:-1])
    attackers = attackers if attack else 0
    claims = [10**9] * attackers + sizes[attackers:]
    w = np.zeros((X.shape[1], 10))
    for round in range(1, ROUNDS + 1):
        honest = np.array([epoch(w, rows, rng) for rows in parts[attackers:]])
        models = [*(attack(honest, rng) for _ in range(attackers)), *honest]
        replies = map(reply, range(len(sizes)), models, claims)
        [w] = strategy.aggregate_train(round, list(replies))[0].to_numpy_ndarrays()
    return 100 * np.mean((X_TEST @ w).argmax(axis=1) == Y_TEST)


def weights():
    strategies = {
        "FedAvg": FedAvg,
        "TrimmedMean": lambda: Screened(FedAvg(), TrimmedMean(2)),
        "TrimmedMean 0.3": lambda: Screened(FedAvg(), TrimmedMean(2), max_share=0.3),
        "TrimmedMean 0.4": lambda: Screened(FedAvg(), TrimmedMean(2), max_share=0.4),
        "Median 0.4": lambda: Screened(FedAvg(), Median(2), max_share=0.4),
        "GeometricMedian 0.4": lambda: Screened(FedAvg(), GeometricMedian(2), max_share=0.4),
    }
    attacks = ["none", "gaussian", "sign-flip", "alie"]
    print("sites", "strategy", *attacks, sep=" | ")
    for sites, sizes in SIZES.items():
        for name, make in strategies.items():
            runs = [[accuracy(make(), sizes, ATTACKS[a], 2, s) for s in SEEDS] for a in attacks]
            print(sites, name, *(f"{np.mean(scores):.1f}" for scores in runs), sep=" | ")


def detection():
    modes = {
        "off": {},
        "rank": {"detect": "rank"},
        "exclude, window 5": {"detect": "exclude", "detect_window": 5},
        "exclude": {"detect": "exclude"},
    }
    print("attack | detect | accuracy | attackers flagged, of 3 | honest nodes flagged, of 7")
    for name, attack in ATTACKS.items():
        for mode, options in modes.items():
            rows = []
            for seed in SEEDS:
                strategy = Screened(FedAvg(), TrimmedMean(2), **options)
                score = accuracy(strategy, EQUAL, attack, 3, seed)
                flagged = np.array([s["node"] for s in strategy.suspects if s["flagged_by"]])
                caught = np.sum(flagged < 3) if attack else 0
                rows.append([score, caught, len(flagged) - caught])
            print(name, mode, *(f"{mean:.1f}" for mean in np.mean(rows, axis=0)), sep=" | ")


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    for trial in weights, detection:
        if trial.__name__ in sys.argv[1:] or not sys.argv[1:]:
            trial()
