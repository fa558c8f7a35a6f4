"""Named scores beside the loss and the accuracy, gathered batch by batch over the test set."""

from typing import Protocol

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.data.samples import Labels

MINORITY_RECALL, WORST_RECALL = "minority_recall", "worst_recall"
LABELS = {
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "auc": "AUC",
    MINORITY_RECALL: "minority recall",
    WORST_RECALL: "worst recall",
}
"""How the built-in scores are shown, in order. Each lies between 0 and 1."""

IMBALANCED = 0.6
"""The share of the samples from which one class counts as the majority."""


class Meter(Protocol):
    """Measures several models in one pass. Whatever it names reaches the summary and reports."""

    def add(self, outputs: Vector, y: Labels) -> None:
        """Take in a batch. The outputs have the shape (models, outputs, samples)."""

    def scores(self) -> dict[str, Vector]:
        """Return each score, with one number for each model."""


class ClassMeter:
    """Balanced accuracy, macro F1 and two recalls. An output that is not finite is wrong."""

    def __init__(self, models: int, classes: int) -> None:
        self._true = np.zeros(classes, np.int64)
        self._predicted, self._right = np.zeros((2, models, classes), np.int64)

    def add(self, outputs: Vector, y: Labels) -> None:
        models, classes = self._right.shape
        # Over so short an axis, `argmax` takes several times as long as a comparison.
        guesses = outputs[:, 1] > outputs[:, 0] if classes == 2 else outputs.argmax(axis=1)
        answered = np.isfinite(outputs).all(axis=1)
        # Each model counts in 2 * classes + 1 cells: wrong guesses, right ones, and no answer.
        cells = np.where(answered, guesses + classes * (guesses == y), 2 * classes)
        cells += (2 * classes + 1) * np.arange(models)[:, None]
        counts = np.bincount(cells.ravel(), minlength=models * (2 * classes + 1))
        wrong, right = np.hsplit(counts.reshape(models, -1)[:, :-1], 2)
        self._true += np.bincount(y, minlength=classes)
        self._predicted += wrong + right
        self._right += right

    def scores(self) -> dict[str, Vector]:
        true, right = self._true, self._right
        present, either = true > 0, true + self._predicted
        recalls, f1 = right[:, present] / true[present], 2 * right / np.maximum(either, 1)
        found = {
            "balanced_accuracy": recalls.mean(axis=1),
            WORST_RECALL: recalls.min(axis=1),
            # As in scikit-learn, a class that is neither present nor predicted is left out.
            "macro_f1": f1.sum(axis=1) / (either > 0).sum(axis=1),
        }
        if IMBALANCED * true.sum() <= true.max() < true.sum():
            others = np.arange(len(true)) != true.argmax()
            found[MINORITY_RECALL] = right[:, others].sum(axis=1) / true[others].sum()
        return found


class AucMeter:
    """For two classes: how often a sample of one outranks a sample of the other. A tie is half."""

    def __init__(self) -> None:
        self._negatives: list[Vector] = []
        self._positives: list[Vector] = []

    def add(self, outputs: Vector, y: Labels) -> None:
        margins = outputs[:, 1] - outputs[:, 0]
        self._negatives.append(margins.compress(y == 0, axis=1))
        self._positives.append(margins.compress(y == 1, axis=1))

    def scores(self) -> dict[str, Vector]:
        negatives, positives = np.hstack(self._negatives), np.hstack(self._positives)
        if not (pairs := negatives.shape[1] * positives.shape[1]):
            return {}
        negatives.sort()
        positives.sort()  # which makes the searches quicker
        twice = [
            low.searchsorted(high, "left").sum() + low.searchsorted(high, "right").sum()
            for low, high in zip(negatives, positives, strict=True)
        ]
        undefined = np.isnan(negatives[:, -1]) | np.isnan(positives[:, -1])  # NaN sorts last
        return {"auc": np.where(undefined, np.nan, np.array(twice) / (2 * pairs))}


def class_meters(models: int, classes: int) -> list[Meter]:
    """Return new meters of the named scores, for a group of so many models."""
    meters: list[Meter] = [ClassMeter(models, classes)] if classes else []
    return [*meters, AucMeter()] if classes == 2 else meters
