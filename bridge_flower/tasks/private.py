"""A node's objective under DP-SGD. Nothing else that a step can reach reads its samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bridge_flower.algorithms.objective import Objective
from bridge_flower.common import ConfigError, Indices, Purpose, State, Vector, stream
from bridge_flower.common.gpu import beside, download, typed_as, zeros_like
from bridge_flower.common.layout import Layout
from bridge_flower.common.threads import one_thread
from bridge_flower.defences.trusted import TrustedObjective
from bridge_flower.privacy.accounting import Budget
from bridge_flower.privacy.ledger import Ledger
from bridge_flower.privacy.mechanism import (
    Uniform,
    clip_factors,
    from_entropy,
    gaussian,
    poisson_sample,
)
from bridge_flower.tasks.models.base import DenseModel, Draw
from bridge_flower.tasks.trainer import Batch, Trainer

STEPS = "privacy.steps"
"""The entry of a node's state that counts its private gradients."""


class NotPrivateError(ConfigError):
    def __init__(self, need: str, algorithm: str = "the algorithm") -> None:
        super().__init__(
            f"epsilon cannot be honoured: {algorithm} needs {need}. Choose one that takes one "
            "gradient for each step, such as robust, bridge-t or dgd."
        )
        self.need = need


class OnlyGradients(Objective):
    def loss(self, w: Vector) -> float:
        raise NotPrivateError("losses on a node's samples")

    def whole(self) -> Objective:
        raise NotPrivateError("gradients on all of a node's samples")


@dataclass(eq=False, repr=False)
class PrivateBatch(OnlyGradients):
    """Each gradient has a new sample and new noise, and is counted.

    A simulation draws them by the count in the node's state, which a step that is only tried leaves
    as it is. A device draws from the system's entropy, and its ledger is charged at once.
    """

    _trainer: Trainer
    _node: int
    _plain: Batch
    """Only for its trusted samples."""
    _budget: Budget
    _clip_norm: float
    _ledger: Ledger | None
    _state: Mapping[str, Vector] = field(default_factory=dict, init=False)
    _steps: int = field(default=0, init=False)

    @property
    def layout(self) -> Layout:
        return self._plain.layout

    @property
    def trusted(self) -> TrustedObjective | None:
        return self._plain.trusted

    @property
    def draw(self) -> Draw:
        return self._plain.draw

    @property
    def is_spent(self) -> bool:
        if self._ledger:
            return self._ledger.is_spent(sampling_rate(self._trainer, self._node))
        return self._steps >= self._budget.steps

    def start_from(self, state: Mapping[str, Vector]) -> None:
        self._plain.start_from(state)
        self._state, self._steps = state, steps_in(state)

    def state_changes(self) -> State:
        return counted(self._steps)

    def gradient(self, w: Vector) -> Vector:
        trainer, node = self._trainer, self._node
        rate, uniform = sampling_rate(trainer, node), self._uniform()
        if (noise := self._charge(rate)) is None:
            return zeros_like(w)
        self._steps += 1
        rows = poisson_sample(shard := trainer.shards[node], rate, uniform)
        at_node = trainer.at({node: dict(self._state)})
        total = clipped_sum(at_node, node, w, rows, self._clip_norm, uniform)
        total += noise * self._clip_norm * gaussian(len(total), uniform)
        # By the expected size of the batch, since its true size must stay secret.
        mean = beside(total / (rate * len(shard)), w)
        return typed_as(mean, w) + trainer.weight_decay * w

    def _charge(self, rate: float) -> float | None:
        if self._ledger:
            return self._ledger.charge(rate)
        return None if self.is_spent else self._budget.noise(rate)

    def _uniform(self) -> Uniform:
        if self._ledger:
            return from_entropy
        return stream(self._trainer.seed, Purpose.PRIVACY, self._node, self._steps).random


def sampling_rate(trainer: Trainer, node: int) -> float:
    return min(1.0, trainer.batch_size / len(trainer.shards[node])) or 1.0


def counted(steps: int) -> State:
    return {STEPS: np.array([steps], np.float64)}


def steps_in(state: Mapping[str, Vector]) -> int:
    return int(state[STEPS][0])


@np.errstate(all="ignore")
def clipped_sum(
    trainer: Trainer, node: int, w: Vector, rows: Indices, clip_norm: float, uniform: Uniform
) -> Vector:
    """Return the sum of some rows' clipped gradients, in float64. One not finite counts as 0."""
    total = np.zeros(len(w))
    if isinstance(model := trainer.model, DenseModel):
        for x, y in trainer.data.train.batches(rows):
            with one_thread():
                layers = model.layers(download(w), x.reshape(len(x), -1), y)
                total += _clipped_layers(layers, clip_norm)
        return total
    # Each sample passes through the model alone, so that nothing in it can mix two of them.
    for row, number in zip(rows[:, None], uniform(len(rows)) * 2**32, strict=True):
        gradient = download(trainer.gradient_on(row, w, None, (node, int(number)))).astype(float)
        if factor := clip_factors(np.square(gradient).sum(), clip_norm):
            total += factor * gradient
    return total


def _clipped_layers(layers: list[tuple[Vector, Vector]], clip_norm: float) -> Vector:
    """A sample's gradient is an outer product in each layer, whose norm needs only its factors."""
    layers = [(inputs.astype(float), slopes.astype(float)) for inputs, slopes in layers]
    squares = [
        (1 + np.einsum("ij,ij->i", inputs, inputs)) * np.square(slopes).sum(axis=0)
        for inputs, slopes in layers
    ]
    factors = clip_factors(np.sum(squares, axis=0), clip_norm)
    kept = slice(None) if factors.all() else factors > 0  # 0 times NaN is NaN
    parts = []
    for inputs, slopes in layers:
        clipped = slopes[:, kept] * factors[kept]
        parts += [(clipped @ inputs[kept]).ravel(), clipped.sum(axis=1)]
    return np.concatenate(parts)
