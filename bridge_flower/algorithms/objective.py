"""What an algorithm may ask of a node's private data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.common.threads import run_in_threads, threads_for


class Objective(ABC):
    """A node's loss on one batch. Every call sees the same batch."""

    @abstractmethod
    def gradient(self, w: Vector) -> Vector:
        """Return the gradient of the loss at the parameters `w`."""

    @abstractmethod
    def loss(self, w: Vector) -> float:
        """Return the loss at the parameters `w`."""

    def precompute_gradient(self, w: Vector) -> Callable[[], None] | None:
        """Return a call that computes the next `gradient(w)` on any thread, or None if none can.

        Whoever gets a call must make it before asking for that gradient.
        """
        return None

    @property
    def _statistics(self) -> list[slice]:
        """The parts of the vector that are measured and not learnt, such as a running variance."""
        return []

    @property
    def _shapes(self) -> Sequence[tuple[int, ...]]:
        """The shapes of the arrays that lie end to end in the vector. Empty if they are unknown."""
        return ()

    def _start_from(self, state: Mapping[str, Vector]) -> None:  # noqa: B027
        """Take up what the task keeps in a node's state, and forget any gradients taken so far."""

    def _state_changes(self) -> dict[str, Vector]:
        """Return the entries that the gradients since `_start_from` change, such as buffers."""
        return {}

    def _shifted(self, y: Vector) -> Vector:
        """Move y as far as the model has moved its own parameters, in the last gradient."""
        return y

    def _keep_gradient(self, w: Vector) -> None:  # noqa: B027
        """Expect several calls of `gradient` with this very array. It changes only the speed."""

    def _take_gradient_early(self, w: Vector) -> None:  # noqa: B027
        """Do the work of the next `gradient(w)` now. It changes only the speed."""

    def _batches_at(self, w: Vector) -> bool:
        """Say whether `_take_gradients_together` may gain time for vectors like this one."""
        return False

    def _take_gradients_together(self, cases: Sequence[tuple["Objective", Vector]]) -> None:  # noqa: B027
        """Do `_take_gradient_early` for several nodes' objectives, each with its vector."""

    def ahead(self, w: Vector) -> Callable[[], None] | None:
        """Another name for `precompute_gradient`."""
        return self.precompute_gradient(w)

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


def precompute_gradients_at(cases: Sequence[tuple[Objective, Vector]]) -> None:
    """Take some nodes' gradients in one pass, or on every core, where their model allows."""
    first, w = cases[0]
    if first._batches_at(w):
        first._take_gradients_together(cases)
    # On one thread, a gradient is better taken in its step, while the vector is in the cache.
    elif threads_for(len(cases), values := len(cases) * len(w) * first.samples) > 1:
        calls = [call for each, at in cases if (call := each.precompute_gradient(at))]
        list(run_in_threads(calls, values))
