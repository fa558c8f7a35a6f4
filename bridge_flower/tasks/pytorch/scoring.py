"""Meters for one model of a user's task, which never hold more than a batch of large outputs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from bridge_flower.common import Vector, users_code
from bridge_flower.data.assembly import MULTI_LABEL
from bridge_flower.data.samples import Labels
from bridge_flower.tasks.meters import Meter, class_meters
from bridge_flower.tasks.pytorch.loss.targets import Numbers, Positions, Targets
from bridge_flower.tasks.pytorch.module.model import Prediction, TorchModel
from bridge_flower.tasks.torch_state import seeded

MAIN = ""
"""The name of the score that a run reports as its accuracy."""


class AccuracyMeter:
    def __init__(self) -> None:
        self._right = self._count = 0

    def add(self, outputs: Vector, y: Labels) -> None:
        right, finite = outputs.argmax(axis=1) == y, np.isfinite(outputs)
        # Over so short an axis, `all` takes as long as a small module's last layer.
        self._right += (right if finite.all() else right & finite.all(axis=1)).sum()
        self._count += len(y)

    def scores(self) -> dict[str, Vector]:
        return {MAIN: np.array([self._right / max(1, self._count)])}


class MultiLabelMeter:
    """The share of labels that are right, the share of samples with all right, and micro F1."""

    def __init__(self) -> None:
        self._parts, self._wholes = np.zeros((2, 3))

    def add(self, outputs: Vector, y: Labels) -> None:
        guesses, true = outputs[0].T > 0, y == 1
        right = (guesses == true) & np.isfinite(outputs[0].T)
        self._parts += right.sum(), right.all(axis=1).sum(), 2 * (right & true).sum()
        self._wholes += right.size, len(right), guesses.sum() + true.sum()

    def scores(self) -> dict[str, Vector]:
        shares = self._parts / np.maximum(self._wholes, 1)
        return dict(zip([MAIN, "exact_match", "micro_f1"], shares[:, None], strict=True))


class R2Meter:
    """Each output is held against its own mean, among the samples that have as many outputs."""

    def __init__(self) -> None:
        self._error = 0.0
        self._moments: dict[int, tuple[int, Any, float]] = {}

    def add(self, outputs: Vector, y: Labels) -> None:
        self._error += float(np.square(outputs[0] - y.T).sum(dtype=np.float64))
        count, mean, spread = self._moments.get(y.shape[1], (0, 0.0, 0.0))
        total, offset = count + len(y), y.mean(axis=0, dtype=np.float64) - mean
        spread += len(y) * (y.var(axis=0, dtype=np.float64) + offset**2 * count / total).sum()
        self._moments[y.shape[1]] = total, mean + offset * len(y) / total, spread

    def scores(self) -> dict[str, Vector]:
        spread = np.array([sum(spread for _, _, spread in self._moments.values())])
        return {MAIN: 1 - self._error / spread}


class UsersMetrics:
    """A task's `metrics`: of all the samples at once or, for large outputs, the batches' mean."""

    def __init__(self, metrics: Mapping[str, Callable[[Any, Any], Any]], seed: int | None) -> None:
        self._metrics, self._seed, self._kept = metrics, seed, list[tuple[Any, Any]]()
        self._sums, self._weight = np.zeros(len(metrics)), 0

    def add(self, prediction: Prediction, weight: int) -> None:
        if not self._metrics:
            return
        logits, labels = (None if each is None else each.cpu() for each in prediction[1:])
        if logits is not None and labels is not None and logits.ndim <= 2:
            self._kept.append((logits[None], labels[None]) if not logits.ndim else (logits, labels))
        else:
            self._measure(logits, labels, weight)

    def scores(self) -> dict[str, float]:
        if self._kept:
            logits, labels = map(torch.cat, zip(*self._kept, strict=True))
            self._measure(logits, labels, 1)
        return dict(zip(self._metrics, (self._sums / self._weight).tolist(), strict=True))

    def _measure(self, logits: Any, labels: Any, weight: int) -> None:
        self._weight += weight
        if logits is not None and logits.isnan().any():  # most metrics would raise
            self._sums += np.nan
            return
        for number, (name, metric) in enumerate(self._metrics.items()):
            with seeded(self._seed), users_code(f"The task's metric {name!r}"):
                self._sums[number] += weight * float(metric(logits, labels))


class Scoresheet:
    """All that is measured of one model."""

    def __init__(self, model: TorchModel, named: bool) -> None:
        self._targets, self._loss, self._weight = model.targets, 0.0, 0
        self._meters = _meters(model.targets, named)
        self._users = UsersMetrics(model.task.metrics or {}, model.unless_on_device(0))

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
    others = class_meters(1, targets.classes) if named else []
    # The AUC keeps every output, which is too much where each pixel has one.
    return [AccuracyMeter(), *(others[:1] if isinstance(targets, Positions) else others)]
