"""The local descent that follows screening."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from bridge_flower.algorithms.objective import Objective
from bridge_flower.common import State, Vector
from bridge_flower.common.gpu import beside, zeros_like

OPTIMISER_KEYS = frozenset(["optimizer", "momentum", "nesterov", "local_steps", "l1"])
SGD, ADAM, ADAMW, FROM_TASK = OPTIMISERS = "sgd", "adam", "adamw", "task"
"""The values of the key `optimizer`."""
OPTIMISER_ENTRIES = ("velocity", "adam.", "optimizer.")
"""How the entries begin that optimisers keep in a state."""

ADAM_RATE, _BETAS, _EPSILON = 0.001, (0.9, 0.999), 1e-8
"""The defaults of `torch.optim.Adam`."""


@dataclass(frozen=True)
class Optimiser:
    """Momentum and Nesterov's form of it are those of `torch.optim.SGD`."""

    momentum: float = 0.0
    nesterov: bool = False
    local_steps: int = 1
    l1: float = 0.0
    from_screened: bool = False
    """Take the first gradient at y. That is not BRIDGE's order, but it stays stable when one
    gradient stands for many local steps."""
    trains: ClassVar[bool] = True
    """False in an exchange without training, in which `descend` stays at y."""

    @property
    def averages(self) -> bool:
        """Whether each step is already a mean over many batches."""
        return bool(self.momentum)

    def start(self, w: Vector) -> State:
        return {"velocity": zeros_like(w)} if self.momentum else {}

    def descend(self, state: State, y: Vector, objective: Objective, rate: float) -> State:
        """Take the first step from y by the gradient at w, and any others from where it led."""
        w, changes = y if self.from_screened else state["w"], State()
        for step in range(self.local_steps):
            direction = (objective.following(step) if step else objective).gradient(w)
            y = objective.shifted(y)
            if self.momentum:
                velocity = self.momentum * (state | changes)["velocity"] + direction
                direction = direction + self.momentum * velocity if self.nesterov else velocity
                changes = {"velocity": velocity}
            w = y = soft_threshold(y - rate * direction, rate * self.l1)
        return changes | {"w": w}

    def boosted(self, state: State, objective: Objective, rate: float, boost: float) -> Vector:
        """Return the parameters moved by `boost` more steps, as a poisoned node sends them."""
        return state["w"] - boost * rate * objective.gradient(state["w"])


@dataclass(frozen=True)
class Stay(Optimiser):
    """Takes no step, and notes the vector from which it would have."""

    reached: State = field(default_factory=dict)
    trains = False

    def descend(self, state: State, y: Vector, objective: Objective, rate: float) -> State:
        self.reached["w"] = y
        return {"w": y}


@dataclass(frozen=True)
class Adaptive(Optimiser):
    """The base of optimisers whose step is no multiple of the gradient."""

    def boosted(self, state: State, objective: Objective, rate: float, boost: float) -> Vector:
        w = state["w"]
        stepped = replace(self, local_steps=1).descend(state, w, objective, rate)["w"]
        return w + boost * (stepped - w)


@dataclass(frozen=True)
class Adam(Adaptive):
    """`torch.optim.Adam` or, with a `decay`, `AdamW`. A node's moments are never sent."""

    decay: float = 0.0
    averages = True

    def start(self, w: Vector) -> State:
        steps = beside(np.zeros(1, np.int64), w)
        return {"adam.mean": zeros_like(w), "adam.square": zeros_like(w), "adam.steps": steps}

    def descend(self, state: State, y: Vector, objective: Objective, rate: float) -> State:
        w, (first, second) = y if self.from_screened else state["w"], _BETAS
        mean, square, taken = state["adam.mean"], state["adam.square"], state["adam.steps"].item()
        for step in range(self.local_steps):
            gradient = (objective.following(step) if step else objective).gradient(w)
            y = objective.shifted(y)
            mean = first * mean + (1 - first) * gradient
            square = second * square + (1 - second) * gradient * gradient
            count = taken + step + 1
            scale = (square / (1 - second**count)) ** 0.5 + _EPSILON
            w = y = (1 - rate * self.decay) * y - rate / (1 - first**count) * mean / scale
        steps = state["adam.steps"] + self.local_steps
        return {"w": w, "adam.mean": mean, "adam.square": square, "adam.steps": steps}


def soft_threshold(w: Vector, amount: float) -> Vector:
    """Return the proximal point of `amount` ‖w‖₁."""
    return w - w.clip(-amount, amount) if amount else w
