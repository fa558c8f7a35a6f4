"""Repeat cells of Wu, Chen and Ling's table on MNIST, as docs/results.md describes.

    python scripts/ios_table.py DATA_DIR [--steps 50000] [--start 6] [--only TEXT]

It is no sweep, because each node is told how many of its neighbours are faulty. No key does that.
"""

import argparse
import math
import random
from collections import defaultdict
from dataclasses import replace
from statistics import NormalDist

import networkx as nx
import numpy as np

from bridge_flower.algorithms import Algorithm
from bridge_flower.algorithms.catalogue import find_method
from bridge_flower.algorithms.step_first import Reordered
from bridge_flower.attacks.adversary import Adversary
from bridge_flower.attacks.base import Omniscient, View
from bridge_flower.common import Vector
from bridge_flower.data.datasets import load_dataset
from bridge_flower.data.samples import Dataset, Samples
from bridge_flower.rules import Krum
from bridge_flower.rules.stacks.stack import Layers, Stack
from bridge_flower.runtime.channels.simulated import SimulatedChannel
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.stepper import Stepper
from bridge_flower.tasks.models.linear import Linear
from bridge_flower.tasks.trainer import Trainer
from bridge_flower.topology.graph import Topology

PUBLISHED = {
    ("local", "none"): (90.2, 10.0),
    ("step-first+dgd", "none"): (91.7, 91.7),
    ("step-first+dgd", "gaussian"): (13.8, 13.6),
    ("step-first+bridge-t", "none"): (91.7, 91.6),
    ("step-first+bridge-t", "gaussian"): (91.6, 90.4),
    ("step-first+bridge-t", "sign-flip"): (86.3, 71.0),
    ("step-first+bridge-t", "alie"): (91.6, 82.6),
    ("step-first+bridge-m", "gaussian"): (91.6, 77.9),
    ("step-first+bridge-k", "none"): (90.8, 19.7),
    ("their-krum", "none"): (90.8, 19.7),
    ("ios-original", "none"): (91.7, 91.7),
    ("ios-original", "sign-flip"): (91.7, 91.6),
    ("ios-original", "alie"): (91.7, 86.6),
}
"""The accuracy on IID data, and with one class at each node."""


class TheirKrum(Krum):
    """A server's Krum, on the node and its neighbours."""

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        return self._aggregate(neighbours + own, b)


def make(name: str, b: int) -> Algorithm:
    return Reordered(TheirKrum(b)) if name == "their-krum" else find_method(name).make(b)


def gaussian(view: View) -> Vector:
    return view.mean + 30 * view.rng.standard_normal((view.count, view.own.size), np.float32)


def sign_flip(view: View) -> Vector:
    """The mean has the receiver's own vector in it."""
    honest = len(view._heard)
    return -(honest * view.mean + view.own) / (honest + 1)


def alie(view: View) -> Vector:
    """It adds the sample deviation, by a factor that follows from the size of the neighbourhood."""
    honest = len(view._heard)
    neighbours = honest + view.count
    supporters = (neighbours + 1) // 2 - view.count
    factor = NormalDist().inv_cdf(1 - supporters / neighbours)
    return view.mean + factor * math.sqrt(honest / (honest - 1)) * view.deviation


ATTACKS = {"gaussian": gaussian, "sign-flip": sign_flip, "alie": alie}


def network(attacked: bool) -> tuple[nx.Graph, list[int]]:
    """Draw the graph and the faulty nodes from the authors' seed. Unattacked, those are absent."""
    rng = random.Random(300)
    graph = nx.fast_gnp_random_graph(12, 0.7, seed=rng)
    faulty = rng.sample(list(graph), 2)
    if attacked:
        return graph, faulty
    graph.remove_nodes_from(faulty)
    return nx.convert_node_labels_to_integers(graph), []


def centred(data: Dataset) -> Dataset:
    """Scale the pixels to lie from −1 to 1."""
    train, test = (
        Samples(each.inputs * np.float32(2 / each.white) - 1, each.labels, white=1)
        for each in (data.train, data.test)
    )
    return replace(data, train=train, test=test)


def accuracy(
    data: Dataset, algorithm: str, attack: str, iid: bool, steps: int, start: float
) -> float:
    """Return the honest nodes' mean, over ten evaluations in the last tenth of the run."""
    graph, faulty = network(attack != "none")
    honest = [node for node in graph if node not in faulty]
    owners = np.arange(len(data.train)) * 10 // len(data.train) if iid else data.train.labels
    shards = {node: np.flatnonzero(owners == rank) for rank, node in enumerate(honest)}
    model = Linear(math.prod(data.shape), data.classes, hinge=False)
    task = Trainer(data, model, shards, batch_size=32, weight_decay=0.01, seed=0)
    adversary = Adversary(faulty, [Omniscient(ATTACKS[attack])]) if faulty else Adversary()

    neighbourhoods, groups = Topology.of(graph).neighbourhoods, defaultdict(dict)
    for node in honest:
        groups[len(graph[node].keys() & faulty)][node] = neighbourhoods[node]
    hosts = [
        Host(
            Stepper(make(algorithm, b), task.objective, lambda round: 0.9 / math.sqrt(round + 1)),
            group,
            SimulatedChannel(adversary=adversary),
        )
        for b, group in groups.items()
    ]
    for host in hosts:
        for node in host.neighbourhoods:
            noise = np.random.default_rng(node).standard_normal(task.initial().size, np.float32)
            host.start(node, task.initial() + start * noise)

    scores, evaluated = [], {steps - back * steps // 100 for back in range(10)}
    for step in range(1, steps + 1):
        sent = {n: x for host in hosts for n, x in host.send().items()} if len(hosts) > 1 else {}
        for host in hosts:
            host.step(sent)
        if step in evaluated:
            scores.append(task.evaluate([s["w"] for h in hosts for s in h.states.values()])[1])
    assert not any(host.tally["unscreened"] for host in hosts)
    return 100 * float(np.mean(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--start", type=float, default=6, help="the first weights' deviation")
    parser.add_argument("--only", default="", help="run only the cells with this in their name")
    arguments = parser.parse_args()
    if arguments.steps < 100:
        parser.error("--steps must be 100 or more")
    data = centred(load_dataset("mnist", arguments.data_dir))
    size = arguments.steps, arguments.start
    for (algorithm, attack), figures in PUBLISHED.items():
        for partition, published in zip(("iid", "one-class"), figures, strict=True):
            if arguments.only in (name := f"{algorithm} {attack} {partition}"):
                ours = accuracy(data, algorithm, attack, partition == "iid", *size)
                print(f"{name}: {ours:.1f}, published {published}", flush=True)


if __name__ == "__main__":
    main()
