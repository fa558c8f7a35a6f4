"""What an algorithm may ask of a node's private data."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.common.layout import Layout
from bridge_flower.defences.trusted import TrustedObjective


class Objective(ABC):
    """A node's loss on one batch. Every call sees the same batch."""

    @abstractmethod
    def gradient(self, w: Vector) -> Vector:
        """Return the gradient of the loss at the parameters `w`."""

    @abstractmethod
    def loss(self, w: Vector) -> float:
        """Return the loss at the parameters `w`."""

    @property
    def layout(self) -> Layout:
        return Layout()

    @property
    def trusted(self) -> TrustedObjective | None:
        """The loss on the samples that the node's defence may trust, if it has any."""
        return None

    @property
    def is_spent(self) -> bool:
        """Whether the node has spent its privacy budget, so that it only screens."""
        return False

    def start_from(self, state: Mapping[str, Vector]) -> None:  # noqa: B027
        """Take up what the task keeps in a node's state, and forget any gradients taken so far."""

    def state_changes(self) -> dict[str, Vector]:
        """Return the entries that the gradients since `start_from` change, such as buffers."""
        return {}

    def shifted(self, y: Vector) -> Vector:
        """Move y as far as the model has moved its own parameters, in the last gradient."""
        return y

    def keep_gradient(self, w: Vector) -> None:  # noqa: B027
        """Expect several calls of `gradient` with this very array. It changes only the speed."""

    def take_gradient_early(self, w: Vector) -> None:  # noqa: B027
        """Do the work of the next `gradient(w)` now. It changes only the speed."""

    def precompute_gradients(self, cases: Sequence[tuple[Any, Vector]]) -> None:  # noqa: B027
        """Do that for several nodes' objectives of this kind, if together they are faster."""

    def losses(self, ws: Vector) -> Vector:
        """Return the loss of each row."""
        return np.array([self.loss(w) for w in ws])

    @property
    def samples(self) -> int:
        """How many samples the batch has."""
        return 1

    def whole(self) -> "Objective":
        """Return the loss on all the node's samples."""
        return self

    def following(self, batches: int) -> "Objective":
        """Return the loss on a later batch."""
        return self

    def sweep(self, w: Vector, y: Vector, rate: float) -> Vector:
        """Set each coordinate in turn to that of y − ρ g(w), with w as it stands by then."""
        w = w.copy()
        for k in range(len(w)):
            w[k] = y[k] - rate * self.gradient(w)[k]
        return w
