"""The `Task` of a user's module, which is scored one model and one batch at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from bridge_flower.attacks.base import Labelled
from bridge_flower.common import Indices, Purpose, Vector, stream
from bridge_flower.gpu import is_tensor
from bridge_flower.tasks.data.assembly import MULTI_LABEL
from bridge_flower.tasks.data.samples import Samples
from bridge_flower.tasks.meters import AucMeter, ClassMeter, Meter
from bridge_flower.tasks.models.base import Draw
from bridge_flower.tasks.pytorch.batching import Batcher, Job
from bridge_flower.tasks.pytorch.meters import (
    MAIN,
    AccuracyMeter,
    MultiLabelMeter,
    R2Meter,
    UsersMetrics,
)
from bridge_flower.tasks.pytorch.model import READING, Prediction, Statistics, TorchModel
from bridge_flower.tasks.pytorch.stream import batch_of
from bridge_flower.tasks.pytorch.targets import Numbers, OneHot, Positions, Targets
from bridge_flower.tasks.task import LEAST_R2, Batch, Evaluation, Task

CALIBRATION = 256
"""How many of a node's training samples give its normalisation layers their statistics."""

_NUMBERS_AT_ONCE, _MOST_AT_ONCE = 2**16, 512


@dataclass
class ModuleTask(Task):
    model: Any
    """A `TorchModel`."""

    def objective(self, node: int, round: int) -> "ModuleBatch":
        return ModuleBatch(self, node, round * self.steps)

    @cached_property
    def batcher(self) -> Batcher:
        return Batcher(self.model)

    def statistics(self, w: Vector, node: int) -> Statistics:
        """Measure them on a node's own samples. A server takes the median of its clients'."""
        if not self.model.has_statistics:
            return []
        if isinstance(self.shards, Sequence) and node >= len(self.shards):
            each = zip(*(self.statistics(w, n) for n in range(len(self.shards))), strict=True)
            return [
                torch.stack(values).sort(dim=0).values[(len(values) - 1) // 2] for values in each
            ]
        rows = stream(self.seed, Purpose.MODULE).permutation(self.shards[node])[:CALIBRATION]
        found: Statistics = self.model.statistics(w, batch_of(self.data.train, rows, self.seed))
        return found

    def mean_losses(self, ws: Vector, rows: Indices, draw: Draw) -> Vector:
        batch = batch_of(self.data.train, rows, self.model.seed_of(draw, READING))
        return np.array(
            [self.model.predict(w, self.statistics(w, draw[0]), batch).loss.item() for w in ws]
        )

    def _poisoned_samples(
        self, rows: Indices, poison: Callable[[Labelled, int, int], Labelled]
    ) -> Samples:
        train, targets = self.data.train, self.model.targets

        def change(samples: Labelled) -> Labelled:
            x, true = samples
            one_hot = isinstance(targets, OneHot)
            x, y = poison(
                (x, true.argmax(axis=1) if one_hot else true), targets.classes, train.white
            )
            if one_hot:
                y = (y[:, None] == np.arange(targets.classes)).astype(true.dtype)
            elif isinstance(targets, Positions):  # what is passed over stays so
                y = np.where((true >= 0) & (true < targets.classes), y, true)
            return x, y

        return train.changed(rows, change)

    def _evaluate(
        self, ws: Sequence[Vector], nodes: Sequence[int], samples: int, named: bool
    ) -> Evaluation:
        model: TorchModel = self.model
        rows = np.sort(self._test_rows(samples))
        size = min(_MOST_AT_ONCE, max(self.batch_size, _NUMBERS_AT_ONCE // model.numbers, 1))
        statistics = [self.statistics(w, node) for w, node in zip(ws, nodes, strict=True)]
        sheets = [_Scoresheet(model, named) for _ in ws]
        for start in range(0, len(rows), size):
            batch = batch_of(self.data.test, rows[start : start + size], self.seed + start)
            for w, own, sheet in zip(ws, statistics, sheets, strict=True) if batch.count else ():
                sheet.add(model.predict(w, own, batch), batch.count)
        found = [sheet.scores() for sheet in sheets]
        accuracies = np.array([self._accuracy(scores) for scores in found])
        losses = np.array([scores.pop("loss") for scores in found])
        found = [{name: v for name, v in scores.items() if name != MAIN} for scores in found]
        return losses, accuracies, found if named and any(found) else []

    def _accuracy(self, scores: dict[str, float]) -> float:
        value = scores[self.metric.removeprefix("-")] * (-1 if self.metric[:1] == "-" else 1)
        return max(value, LEAST_R2) if math.isfinite(value) else LEAST_R2


class ModuleBatch(Batch):
    _task: ModuleTask

    def _batches_at(self, w: Vector) -> bool:
        return not is_tensor(w) and self._task.batcher.applies

    def _take_gradients_together(self, cases: Sequence[tuple[Any, Vector]]) -> None:
        jobs = []
        for batch, w in cases:
            if not batch._has_gradient(w):
                batch._precomputed = w, (total := batch._task.weight_decay * w)
                jobs.append(Job(w, batch._task.data.train, batch._rows, total, batch.draw))
        self._task.batcher.add_gradients(jobs)


class _Scoresheet:
    """All that is measured of one model."""

    def __init__(self, model: TorchModel, named: bool) -> None:
        self._targets, self._loss, self._weight = model.targets, 0.0, 0
        self._meters = _meters(model.targets, named)
        self._users = UsersMetrics(model.task.metrics or {})

    def add(self, prediction: Prediction, weight: int) -> None:
        if self._meters:
            outputs, y = self._targets.measured(prediction.logits, prediction.labels)
            if not (weight := len(y)):  # tokens or pixels count, where those have the labels
                return
            for meter in self._meters:
                meter.add(outputs[None], y)
        self._users.add(prediction, weight)
        self._loss += weight * prediction.loss.item()
        self._weight += weight

    def scores(self) -> dict[str, float]:
        found = {k: float(v[0]) for meter in self._meters for k, v in meter.scores().items()}
        return found | self._users.scores() | {"loss": self._loss / max(1, self._weight)}


def _meters(targets: Targets, named: bool) -> list[Meter]:
    if not targets.problem:
        return []
    if type(targets) is Numbers:
        return [R2Meter()]
    if targets.problem == MULTI_LABEL:
        return [MultiLabelMeter()]
    meters: list[Meter] = [AccuracyMeter(), ClassMeter(1, targets.classes), AucMeter()]
    # The AUC keeps every output, which is too much where each pixel has one.
    has_auc = targets.classes == 2 and not isinstance(targets, Positions)
    return meters[: 2 + has_auc if named else 1]
