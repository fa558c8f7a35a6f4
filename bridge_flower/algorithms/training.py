"""Local training by a user's own function, which takes a model and returns a model."""

from abc import abstractmethod
from dataclasses import dataclass

from bridge_flower.algorithms.objective import Objective
from bridge_flower.algorithms.optimiser import Optimiser
from bridge_flower.common import ConfigError, State, Vector


class NeedsMoreThanModelsError(ConfigError):
    pass


class Training(Objective):
    """A node's data, where all that can be asked of it is a trained model."""

    @abstractmethod
    def train(self, state: State, y: Vector) -> State:
        """Train from the parameters y, and return the entries of the state that change."""

    def gradient(self, w: Vector) -> Vector:
        raise NeedsMoreThanModelsError("gradients")

    def loss(self, w: Vector) -> float:
        raise NeedsMoreThanModelsError("losses on a node's training data")


@dataclass(frozen=True)
class LocalTraining(Optimiser):
    """Takes the place of the gradient step, for an objective that is a `Training`."""

    keeps_start: bool = False
    """Whether the state keeps the model that training started from, which `boosted` needs."""

    def start(self, w: Vector) -> State:
        return {"start": w} if self.keeps_start else {}

    def descend(self, state: State, y: Vector, objective: Objective, rate: float) -> State:
        assert isinstance(objective, Training)
        return self.start(y) | objective.train(state, y)

    def boosted(self, state: State, objective: Objective, rate: float, boost: float) -> Vector:
        return state["w"] + boost * (state["w"] - state["start"])
