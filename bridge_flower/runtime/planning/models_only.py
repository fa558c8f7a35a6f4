"""Whether an algorithm can work with nothing but models, as in a user's app or on a server."""

import math

import networkx as nx
import numpy as np

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.training import LocalTraining, NeedsMoreThanModelsError, Training
from bridge_flower.common import ConfigError, State, Vector
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.stepper import Stepper
from bridge_flower.topology.graph import Topology


class _NoTraining(Training):
    def train(self, state: State, y: Vector) -> State:
        return {"w": y}


def check_needs_only_models(name: str, algorithm: Algorithm, why: str) -> None:
    """Try one round of one small node, so that a user's own algorithm is judged too.

    `why` completes the error's sentence "It needs gradients, ...".
    """
    algorithm = algorithm.fitted(2)
    graph = Topology.of(nx.complete_graph(algorithm.min_neighbours + 2))
    others = {node: np.array([node, 1], np.float32) for node in range(1, len(graph))}
    stepper = Stepper(
        algorithm,
        objective=lambda node, round: _NoTraining(),
        rate=lambda round: math.nan,  # it shows in the result of any algorithm that uses it
        optimiser=LocalTraining(),
    )
    host = Host(stepper, {0: graph.neighbourhoods[0]})
    try:
        if algorithm.pools_data:
            raise NeedsMoreThanModelsError("all the nodes' data in one place")
        host.start(0, np.array([0, 1], np.float32))
        while host.clock.round == 0:
            host.step(others)
        if np.isnan(host.states[0]["w"]).any():
            raise NeedsMoreThanModelsError("the learning rate of a gradient step")
    except NeedsMoreThanModelsError as needed:
        raise ConfigError(
            f"{name} needs {needed}, {why}. Choose an algorithm that needs only models, such as "
            "bridge-t or robust."
        ) from None
