"""From a config to all that a run needs. Whatever can be refused is refused here."""

import math
import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from bridge_flower.algorithms import ALGORITHMS
from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.bridge import Bridge
from bridge_flower.attacks import find_attack
from bridge_flower.attacks.adversary import Adversary
from bridge_flower.common import ConfigError, Purpose, stream
from bridge_flower.runtime.config import AUTO, CIRCUMSTANCES, DEFAULTS, Config, spelled
from bridge_flower.runtime.fit import DENSER, cautions, check_connected, check_degrees
from bridge_flower.runtime.host import Host
from bridge_flower.tasks.datasets import load_dataset
from bridge_flower.tasks.models import MODELS
from bridge_flower.tasks.own_data import read_own_data
from bridge_flower.tasks.partitions import partition
from bridge_flower.tasks.task import LEARNING_RATES, Task
from bridge_flower.topology.families import FAMILIES, Shape, draw_graph
from bridge_flower.topology.files import read_graph
from bridge_flower.topology.graph import Topology


@dataclass(frozen=True)
class Plan:
    """The same config gives the same plan in every process, so only the config need travel."""

    config: Config
    """With every `auto` that applies replaced by its value."""
    algorithm: Algorithm
    topology: Topology
    own_graph: bool
    """Whether the graph is the user's, so that the config alone cannot make it again."""
    adversary: Adversary
    nodes: list[int]
    """The nodes that take part: all of them, or the one that holds the pooled data."""
    warnings: list[str]
    own_data: str = ""
    """A device's own file, which takes the place of its share of the data set."""

    @cached_property
    def task(self) -> Task:
        """Loaded at first use, since the server of real devices has no data."""
        config = self.config
        if self.own_data:
            data = read_own_data(Path(self.own_data), config.classes, config.model == "cnn")
            shards = [np.arange(len(data.train))] * config.nodes
        else:
            if config.classes != DEFAULTS.classes:
                raise ConfigError(f"{config.dataset} has 10 classes. Leave classes out.")
            data = load_dataset(config.dataset, config.data_dir, config.download)
            rng, labels = stream(config.seed, Purpose.PARTITION), data.train.labels
            shards = partition(config.partition, labels, config.nodes, config.dirichlet_alpha, rng)
        batch_size = config.batch_size
        if self.algorithm.pools_data:
            honest = [rows for node, rows in enumerate(shards) if node not in self.adversary.faulty]
            shards = [np.concatenate(honest)] * config.nodes
            batch_size *= len(honest)  # as many samples a round as they would see together
        model = MODELS[config.model](data.train.images.shape[1:], data.classes)
        return Task(data, model, shards, batch_size, config.weight_decay, config.seed)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What decides the result. Defaults are left out, so that a new key changes nothing."""
        usual, ignored = DEFAULTS.keys(), CIRCUMSTANCES | {"topology"}
        keys = {k: v for k, v in self.config.keys().items() if k not in ignored and v != usual[k]}
        own = {"data": self.task.data.train.digest()} if self.own_data else {}
        return keys | {"topology": self.topology.digest()} | own

    @property
    def eval_every(self) -> int:
        return self.config.eval_every or math.ceil(self.config.rounds / 20)

    def describe(self) -> str:
        config, faulty = self.config, len(self.adversary.faulty)
        faults = f"{faulty} faulty ({config.attack})" if faulty else "none faulty"
        screening = f" with b={config.b}" if isinstance(self.algorithm, Bridge) else ""
        return (
            f"{config.algorithm}{screening}: {config.nodes} nodes, {faults}; "
            f"{config.model} model on {config.dataset} ({config.partition})"
        )

    def rate(self, round: int) -> float:
        rate, decay = float(self.config.learning_rate), self.config.decay_rounds
        return rate * decay / (decay + round) if decay else rate

    def host(self, nodes: Iterable[int]) -> Host:
        """Return a host of some of the nodes, before their first round."""
        initial, objective = self.task.initial(), self.task.objective
        states = {node: self.algorithm.start(initial, objective(node, 0)) for node in nodes}
        neighbourhoods = {node: self.topology.neighbourhoods[node] for node in states}
        return Host(self.algorithm, neighbourhoods, objective, self.rate, states, self.adversary)

    def evaluations(self) -> Iterator[int]:
        """Yield the rounds after which the models are evaluated, from 0 to the last."""
        yield from range(0, self.config.rounds, self.eval_every)
        yield self.config.rounds


def make_plan(config: Config, graph: nx.Graph | None = None) -> Plan:
    """Check the config of a simulation, data and all. `graph` stands in for `config.topology`."""
    if config.staleness:
        raise ConfigError(
            "staleness is for real devices: a simulation keeps in step. Leave it out."
        )
    plan = sketch_plan(config, graph)
    _ = plan.task
    return plan


def sketch_plan(
    config: Config, graph: nx.Graph | None = None, names: list[Hashable] | None = None
) -> Plan:
    """Check all of a config but its data. `names` replace the numbers of a named graph's nodes."""
    algorithm = ALGORITHMS[config.algorithm](config.b)
    attack = find_attack(
        config.attack, None if config.attack_scale == "auto" else config.attack_scale
    )
    if graph is None and config.topology not in FAMILIES:
        graph = read_graph(Path(config.topology))
    scale = attack.scale if attack else None
    warnings = list(_unused_keys(config, graph is None, scale is not None))
    topology = _topology(config, algorithm, graph)
    if names:
        topology = replace(topology, names=names)
    faulty = _faulty(config, topology)
    warnings += cautions(algorithm, topology)
    if attack and isinstance(algorithm, Bridge) and len(faulty) > config.b:
        warnings.append(
            f"{len(faulty)} nodes are faulty, but b={config.b}: a node with more than "
            f"{config.b} faulty neighbours has no guarantee."
        )

    settled: dict[str, object] = {"nodes": len(topology)}
    if config.learning_rate == AUTO:
        settled["learning_rate"] = LEARNING_RATES[config.dataset][config.model]
    if scale is not None:
        settled["attack_scale"] = scale
    config = config.model_copy(update=settled)

    nodes = list(range(config.nodes))
    if algorithm.pools_data:
        nodes = [min(set(nodes) - faulty)]
    if config.staleness and config.overlay != "direct":
        raise ConfigError("staleness needs overlay=direct: the relay keeps the nodes in step.")
    if config.hosts > len(nodes):
        raise ConfigError(
            f"hosts={config.hosts} is more than the {len(nodes)} that {config.algorithm} has "
            f"nodes for. Use hosts={len(nodes)} or fewer."
        )
    adversary = Adversary(faulty, attack, config.seed)
    own_graph = graph is not None or bool(names)
    return Plan(config, algorithm, topology, own_graph, adversary, nodes, warnings)


def _topology(config: Config, algorithm: Algorithm, graph: nx.Graph | None) -> Topology:
    denser = DENSER
    if graph is None:
        shape = Shape(**{field.name: getattr(config, field.name) for field in fields(Shape)})
        graph = draw_graph(config.topology, shape, config.seed, algorithm.min_neighbours)
        if keys := FAMILIES[config.topology].keys:
            denser += f" (raise {spelled(keys[0])} or nodes)"
    topology = Topology.of(graph)
    if config.nodes != len(topology) and "nodes" in config.model_fields_set:
        raise ConfigError(
            f"nodes={config.nodes}, but the graph has {len(topology)}. Leave nodes out."
        )
    check_degrees(config.algorithm, ALGORITHMS[config.algorithm], config.b, topology, denser)
    if algorithm.communicates:
        check_connected(graph, denser)
    return topology


def _faulty(config: Config, topology: Topology) -> frozenset[int]:
    if isinstance(config.byzantine, int):
        order = stream(config.seed, Purpose.FAULTS).permutation(len(topology))
        faulty = frozenset(order[: config.byzantine].tolist())
    else:
        index = {str(name): node for node, name in enumerate(topology.names)}
        names = [name.strip() for name in re.split("[,;]", config.byzantine.strip("[] "))]
        for name in filter(None, names):
            if name not in index:
                raise ConfigError(
                    f"byzantine names node {name!r:.40}, which the graph lacks. Give a count, or "
                    f"nodes from {topology.names[0]} to {topology.names[-1]} with commas between."
                )
        faulty = frozenset(index[name] for name in names if name)
    if len(faulty) == len(topology):
        raise ConfigError(
            f"byzantine={config.byzantine!r:.40} leaves none of the {len(topology)} nodes honest. "
            "Lower it."
        )
    return faulty


def _unused_keys(config: Config, named_graph: bool, has_scale: bool) -> Iterator[str]:
    """Warn of each key that was changed, but that another key leaves without effect."""
    used = FAMILIES[config.topology].keys if named_graph else ()
    unused = {key: "this topology" for f in FAMILIES.values() for key in f.keys if key not in used}
    if not has_scale:
        unused["attack_scale"] = f"attack={config.attack}"
    if config.partition != "dirichlet":
        unused["dirichlet_alpha"] = f"partition={config.partition}"
    if config.overlay != "direct":
        for key in ("certs", "insecure", "join_timeout"):
            unused[key] = f"overlay={config.overlay}"
    if config.dataset == "digits":
        unused["data_dir"] = unused["download"] = "dataset=digits"
    for key, cause in unused.items():
        if getattr(config, key) != getattr(DEFAULTS, key):
            yield f"{spelled(key)} has no effect with {cause}."
