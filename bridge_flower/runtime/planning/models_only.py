"""Whether an algorithm can work with nothing but models, or with nothing but private gradients."""

import math
from collections.abc import Mapping

import networkx as nx
import numpy as np

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.training import LocalTraining, NeedsMoreThanModelsError, Training
from bridge_flower.common import ConfigError, State, Vector
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.stepper import Stepper
from bridge_flower.tasks.private import NotPrivateError, OnlyGradients, counted, steps_in
from bridge_flower.topology.graph import Topology


class _NoTraining(Training):
    def train(self, state: State, y: Vector) -> State:
        return {"w": y}


class _Counter(OnlyGradients):
    """It counts all the gradients, and in the state those that a `PrivateBatch` would."""

    gradients = _steps = 0

    def start_from(self, state: Mapping[str, Vector]) -> None:
        self._steps = steps_in({**counted(0), **state})

    def state_changes(self) -> State:
        return counted(self._steps)

    def gradient(self, w: Vector) -> Vector:
        self.gradients, self._steps = self.gradients + 1, self._steps + 1
        return w


def check_needs_only_models(name: str, algorithm: Algorithm, why: str) -> None:
    """Try one round of one small node, so that a user's own algorithm is judged too.

    `why` completes the error's sentence "It needs gradients, ...".
    """
    stepper = Stepper(
        algorithm.fitted(2),
        objective=lambda node, round: _NoTraining(),
        rate=lambda round: math.nan,  # it shows in the result of any algorithm that uses it
        optimiser=LocalTraining(),
    )
    try:
        if algorithm.pools_data:
            raise NeedsMoreThanModelsError("all the nodes' data in one place")
        if np.isnan(_tried(stepper)["w"]).any():
            raise NeedsMoreThanModelsError("the learning rate of a gradient step")
    except NeedsMoreThanModelsError as needed:
        raise ConfigError(
            f"{name} needs {needed}, {why}. Choose an algorithm that needs only models, such as "
            "bridge-t or robust."
        ) from None


def check_can_be_private(name: str, algorithm: Algorithm) -> None:
    """The noise is chosen for one gradient in each step."""
    counter = _Counter()
    try:
        state = _tried(Stepper(algorithm.fitted(2), lambda *_: counter, lambda _: 0.1))
    except NotPrivateError as error:
        raise NotPrivateError(error.need, name) from None
    if counter.gradients > 1 or counter.gradients != steps_in(state):
        raise NotPrivateError("more gradients than that of its step", name)


def _tried(stepper: Stepper) -> State:
    """Return the state of a node with two parameters after one round."""
    graph = Topology.of(nx.complete_graph(stepper.algorithm.min_neighbours + 2))
    others = {node: np.array([node, 1], np.float32) for node in range(1, len(graph))}
    host = Host(stepper, {0: graph.neighbourhoods[0]})
    host.start(0, np.array([0, 1], np.float32))
    while host.clock.round == 0:
        host.step(others)
    return host.states[0]
