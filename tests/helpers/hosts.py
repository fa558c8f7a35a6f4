"""Hosts whose losses are simple enough to step by hand."""

from dataclasses import dataclass

import numpy as np

from bridge_flower.algorithms.catalogue import find_method
from bridge_flower.algorithms.objective import Objective
from bridge_flower.algorithms.wrapper import Judged
from bridge_flower.common import Clock
from bridge_flower.runtime.channels.base import Channel
from bridge_flower.runtime.channels.simulated import SimulatedChannel
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.results.simulation import measure
from bridge_flower.runtime.stepper import Stepper
from bridge_flower.topology.graph import Topology


@dataclass
class Bowl(Objective):
    """The loss Σ curvature (w − centre)² / 2."""

    centre: float
    curvature: float = 1.0

    def gradient(self, w):
        return (self.curvature * (w - self.centre)).astype(w.dtype)

    def loss(self, w):
        return float(np.sum(self.curvature * (w - self.centre) ** 2) / 2)


def method(name, b=1, **options):
    """Make an algorithm as the config does. An option's underscores stand for hyphens."""
    texts = {key.replace("_", "-"): str(value) for key, value in options.items()}
    return find_method(name, texts).make(b)


def make_host(
    algorithm, graph, starts, objective=lambda node, t: Bowl(node), rate=0.5, dtype=float, **parts
):
    """Host the nodes that have a start. By default node j's loss is least at w = j.

    `rate` is a number or a function of the round, and `parts` are fields of the host's parts.
    """
    starts = starts if isinstance(starts, dict) else dict(enumerate(starts))
    starts = {node: np.array(w, dtype, ndmin=1) for node, w in starts.items()}
    algorithm = algorithm.fitted(len(next(iter(starts.values()))))
    if detector := parts.pop("detector", None):
        algorithm = Judged(algorithm, detector)
    simulated = {name: parts.pop(name) for name in ("adversary", "network") if name in parts}
    clock = parts.pop("clock", Clock())
    host = Host(
        Stepper(algorithm, objective, rate if callable(rate) else lambda t: rate, **parts),
        dict(enumerate(Topology.of(graph).neighbourhoods)),
        SimulatedChannel(**simulated) if simulated else Channel(),
        clock=clock,
    )
    for node, w in starts.items():
        host.start(node, w)
    return host


def advance(host, rounds, remote=lambda host: {}):
    """Do every exchange of so many more rounds, and return the honest models."""
    end = host.clock.round + rounds
    while host.clock.round < end:
        host.step(remote(host))
    return models(host)


def trained(keys, rounds=None):
    """Return the plan of a config, and its one host after so many rounds, or after all."""
    plan = make_plan(make_config(keys))
    host = plan.host(plan.nodes)
    advance(host, rounds or plan.config.rounds)
    return plan, host


def final_accuracy(keys):
    return measure(*trained(keys)).accuracies.mean()


def honest_models(host):
    return {n: state["w"] for n, state in host.states.items() if host.channel.is_honest(n)}


def models(host):
    return np.array(list(honest_models(host).values()))


def packets(values):
    """Return what nodes 1, 2, … send to node 0."""
    return {node: np.array(value, float, ndmin=1) for node, value in enumerate(values, start=1)}
