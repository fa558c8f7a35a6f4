"""A data set, its partition and a model, as the nodes use them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bridge_flower.common import Indices, Purpose, Vector, stream
from bridge_flower.tasks.datasets import Dataset
from bridge_flower.tasks.models import Labels, Model

LEARNING_RATES = {
    "digits": {"linear": 0.05, "softmax": 1.0, "cnn": 0.2},
    "mnist": {"linear": 0.02, "softmax": 0.5, "cnn": 0.1},
    "fashion-mnist": {"linear": 0.004, "softmax": 0.1, "cnn": 0.1},
    "cifar10": {"linear": 0.0005, "softmax": 0.01, "cnn": 0.05},
}
"""The default for each data set and model."""

# Samples and models are taken this many at a time, which bounds the memory of any batch.
_SAMPLES_AT_ONCE = 1024
_MODELS_AT_ONCE = 64


def _pieces(rows: Indices) -> list[Indices]:
    return [rows[i : i + _SAMPLES_AT_ONCE] for i in range(0, len(rows), _SAMPLES_AT_ONCE)]


@dataclass(frozen=True)
class Task:
    data: Dataset
    model: Model
    shards: list[Indices]
    batch_size: int
    weight_decay: float
    seed: int

    def initial(self) -> Vector:
        """Return the parameters that every node starts from."""
        return self.model.initial(stream(self.seed, Purpose.INITIAL_MODEL))

    def objective(self, node: int, round: int) -> "Batch":
        return Batch(self, node, round)

    def evaluate(self, ws: Sequence[Vector], samples: int = 0) -> tuple[Vector, Vector]:
        """Return each model's loss and accuracy on the test set, or on a fixed sample of it."""
        test = self.data.test
        rows = stream(self.seed, Purpose.TEST_SAMPLE).permutation(len(test))[: samples or None]
        loss, correct = np.zeros(len(ws)), np.zeros(len(ws))
        for start in range(0, len(ws), _MODELS_AT_ONCE):
            group = slice(start, start + _MODELS_AT_ONCE)
            stacked = np.stack(ws[group])
            for x, y in map(test.batch, _pieces(np.sort(rows))):
                scores = self.model.scores(stacked, x)
                loss[group] += self.model.losses(scores, y).sum(axis=1, dtype=np.float64)
                right = (scores.argmax(axis=1) == y) & np.isfinite(scores).all(axis=1)
                correct[group] += right.sum(axis=1)
        return loss / len(rows), correct / len(rows)


class Batch:
    """One node's loss in one round: the mean over its batch, plus weight decay."""

    def __init__(self, task: Task, node: int, round: int) -> None:
        self._task, self._node, self._round = task, node, round

    @cached_property
    def _rows(self) -> Indices:
        task = self._task
        shard = task.shards[self._node]
        if not 0 < task.batch_size < len(shard):
            return shard
        rng = stream(task.seed, Purpose.BATCH, self._node, self._round)
        return shard[rng.choice(len(shard), task.batch_size, replace=False, shuffle=False)]

    def gradient(self, w: Vector) -> Vector:
        total = self._task.weight_decay * w
        for share, x, y in self._shares():
            total += share * self._task.model.gradient(w, x, y)
        return total

    def loss(self, w: Vector) -> float:
        model = self._task.model
        total = self._task.weight_decay * float(w @ w) / 2
        for share, x, y in self._shares():
            total += share * float(model.losses(model.scores(w[None], x), y).mean())
        return total

    def _shares(self) -> Iterator[tuple[float, Vector, Labels]]:
        for rows in _pieces(self._rows):
            yield len(rows) / len(self._rows), *self._task.data.train.batch(rows)
