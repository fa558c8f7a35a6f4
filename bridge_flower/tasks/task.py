"""A data set, its partition and a model, as the nodes use them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bridge_flower.common import Indices, Purpose, Vector, stream
from bridge_flower.tasks.datasets import Dataset
from bridge_flower.tasks.models import Model

LEARNING_RATES = {
    "digits": {"linear": 0.05, "softmax": 0.5, "cnn": 0.4},
    "mnist": {"linear": 0.02, "softmax": 0.25, "cnn": 0.1},
    "fashion-mnist": {"linear": 0.004, "softmax": 0.05, "cnn": 0.1},
    "cifar10": {"linear": 0.00025, "softmax": 0.005, "cnn": 0.05},
}
"""The default for each data set and model, tuned on 100 rounds of `bridge-t`."""

_MODELS_AT_ONCE = 64


@dataclass(frozen=True)
class Task:
    data: Dataset
    model: Model
    shards: list[Indices]
    batch_size: int
    weight_decay: float
    seed: int
    _shuffled: dict[int, tuple[int, Indices]] = field(default_factory=dict, init=False)

    def initial(self) -> Vector:
        """Return the parameters that every node starts from."""
        return self.model.initial(stream(self.seed, Purpose.INITIAL_MODEL))

    def objective(self, node: int, round: int) -> "Batch":
        """Return a node's loss in a round. Each epoch takes whole batches of a new shuffle."""
        shard = self.shards[node]
        if not 0 < self.batch_size < len(shard):
            return Batch(self, shard)
        epoch, batch = divmod(round, len(shard) // self.batch_size)
        if node not in self._shuffled or self._shuffled[node][0] != epoch:
            rng = stream(self.seed, Purpose.BATCH, node, epoch)
            self._shuffled[node] = epoch, rng.permutation(shard)
        start = batch * self.batch_size
        return Batch(self, self._shuffled[node][1][start : start + self.batch_size])

    def evaluate(self, ws: Sequence[Vector], samples: int = 0) -> tuple[Vector, Vector]:
        """Return each model's loss and accuracy on the test set, or on a fixed sample of it."""
        test = self.data.test
        rows = stream(self.seed, Purpose.TEST_SAMPLE).permutation(len(test))[: samples or None]
        loss, correct = np.zeros(len(ws)), np.zeros(len(ws))
        for start in range(0, len(ws), _MODELS_AT_ONCE):
            group = slice(start, start + _MODELS_AT_ONCE)
            stacked = np.stack(ws[group])
            for x, y in test.batches(np.sort(rows)):
                scores = self.model.scores(stacked, x)
                loss[group] += self.model.losses(scores, y).sum(axis=1, dtype=np.float64)
                right = (scores.argmax(axis=1) == y) & np.isfinite(scores).all(axis=1)
                correct[group] += right.sum(axis=1)
        return loss / len(rows), correct / len(rows)


class Batch:
    """One node's loss in one round: the mean over its batch, plus weight decay."""

    def __init__(self, task: Task, rows: Indices) -> None:
        self._task, self._rows = task, rows

    def gradient(self, w: Vector) -> Vector:
        total = self._task.weight_decay * w
        self._task.model.add_gradient(w, self._task.data.train, self._rows, total)
        return total

    def loss(self, w: Vector) -> float:
        model, batches = self._task.model, self._task.data.train.batches(self._rows)
        total = sum(float(model.losses(model.scores(w[None], x), y).sum()) for x, y in batches)
        return total / len(self._rows) + self._task.weight_decay * float(w @ w) / 2
