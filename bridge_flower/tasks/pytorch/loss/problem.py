"""Which kind of label a task has, as its data and its module's first output show."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridge_flower.common import ConfigError
from bridge_flower.data.assembly import MULTI_LABEL, REGRESSION
from bridge_flower.data.samples import Dataset, Samples
from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.pytorch.data.stream import LabelRange, Streamed
from bridge_flower.tasks.pytorch.loss.targets import (
    Classes,
    MultiLabel,
    Numbers,
    OneHot,
    OneLogit,
    Positions,
    Targets,
)

_RESHAPING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "ToCopy", "Select", "Clone")


@dataclass(frozen=True)
class Trial:
    """A batch that has been through the module."""

    batch: TorchBatch
    logits: Tensor | None
    own_loss: Tensor | None
    """The module's."""
    users_loss: Callable[[Tensor, Tensor], Any] | None
    """The task's, as a function of the logits and the labels. It may raise."""


def outputs_for(data: Dataset, batch: TorchBatch) -> int:
    """Return the number of outputs for a function that makes a module: of classes, or of labels."""
    if data.classes or (y := batch.labels) is None:
        return data.classes
    tokens = any(x.dtype.kind == "i" and x.shape == y.shape for x in batch.arrays)
    if y.dtype.kind == "i" and y.size > batch.count and (y.ndim > 2 or tokens):
        return int(_range_of(data).most) + 1
    return y.size // batch.count


def widened(data: Dataset, trial: Trial) -> Dataset:
    """Number the classes as the module does, where it has outputs for more than the data holds."""
    names = data.legend.get("classes", [])
    width = 0 if trial.logits is None else trial.logits.numel() // trial.batch.count
    if not (0 < len(names) < width and all(n.isdecimal() and int(n) < width for n in names)):
        return data
    return with_classes(data, width)


def with_classes(data: Dataset, width: int) -> Dataset:
    """Return a data set whose classes are numbers, with each in the place that its name gives."""
    names = data.legend["classes"]
    numbers = np.array(list(map(int, names)))

    def renumbered(samples: Samples) -> Samples:
        samples = replace(samples, labels=numbers[samples.labels])
        return (
            replace(samples, classes=np.arange(width)) if isinstance(samples, Streamed) else samples
        )

    train = renumbered(data.train)
    return replace(
        data,
        train=train,
        test=train if data.test is data.train else renumbered(data.test),
        trusted=data.trusted and renumbered(data.trusted),
        classes=width,
        legend={**data.legend, "classes": list(map(str, range(width)))},
        warnings=[
            *data.warnings,
            f"The task's model has {width:,} outputs, and the data has {len(names):,} classes. "
            "Each label is taken as the number of its output.",
        ],
    )


def targets_of(data: Dataset, problem: str, trial: Trial) -> Targets:
    """Return the kind of label. `problem` is the run's key, which may ask for a regression."""
    logits, y, count = trial.logits, trial.batch.labels, trial.batch.count
    has_loss = bool(trial.users_loss or trial.own_loss is not None)
    if logits is None or y is None:
        if has_loss:
            return Targets()
        lacks = "its data has no labels" if y is None else "its output has no logits"
        raise ConfigError(
            f"The task has no loss, and {lacks}. Give it a loss, or have the module return one."
        )
    given, wanted = logits.numel() // count, data.classes or y.size // count
    if data.classes == 2 and given == 1:
        return OneLogit(2, _gives_probabilities(trial))
    if data.classes and given == wanted:
        return Classes(given)
    if not data.classes:
        labels = _range_of(data)
        several = wanted > 1 and problem != REGRESSION
        if given == wanted and (problem == MULTI_LABEL or (several and labels.binary)):
            if not labels.whole or labels.least < 0 or labels.most > 1:
                raise ConfigError("problem=multi-label needs labels that are all 0 or 1.")
            if labels.one_hot and problem != MULTI_LABEL and not _gives_probabilities(trial):
                return OneHot(given)
            return MultiLabel(2, _gives_probabilities(trial))
        if given == wanted:
            return Numbers()
        if several and labels.whole and (found := _positions(trial, logits, torch.tensor(y))):
            if labels.most >= found.classes and not has_loss:
                raise ConfigError(
                    f"The task's model has {found.classes:,} classes, but a label is "
                    f"{labels.most:.0f}. Mark a label that is to be passed over with -100."
                )
            return found
        if has_loss and (wanted > 1 or trial.own_loss is not None):
            return Targets()
    need = f"{wanted} classes" if data.classes else f"{wanted} numbers to predict"
    raise ConfigError(
        f"The task's model has {given} outputs for a sample, but the data has {need}. "
        "Change the model, or set problem to classification or regression."
    )


def _range_of(data: Dataset) -> LabelRange:
    if isinstance(data.train, Streamed):
        return data.train.label_range
    return LabelRange().including(data.train.labels).including(data.test.labels)


def _positions(trial: Trial, logits: Tensor, y: Tensor) -> Positions | None:
    """Sequences usually have their classes last, and images have them before the pixels."""
    if logits.ndim < 3:
        return None
    for axis in (-1, 1) if logits.ndim == 3 else (1, -1):
        shape = logits.select(axis, 0).shape
        if y.shape in (shape, (shape[0], 1, *shape[1:]), (shape[0], math.prod(shape[1:]))):
            plain = Positions(logits.shape[axis], axis)
            return replace(
                plain, shifted=_is_shifted(trial, plain, logits, plain.labels(y, logits))
            )
    return None


def _is_shifted(trial: Trial, plain: Positions, logits: Tensor, y: Tensor) -> bool:
    """Labels that repeat the input tokens stand for the next token, unless the loss says not."""
    labels = y.numpy()
    tokens = [x for x in trial.batch.arrays if x.dtype.kind == "i" and x.shape == y.shape]
    repeated = any(((x == labels) | (labels < 0)).all() for x in tokens)
    if not (repeated and y.ndim == 2 and (labels >= 0).any()):  # or they may be masked tokens
        return False
    if (theirs := _users_loss(trial, logits, y) if trial.users_loss else trial.own_loss) is None:
        return True
    same, shifted = (
        abs((replace(plain, shifted=shifted).loss(logits, y) - theirs).item())
        for shifted in (False, True)
    )
    return not (same < shifted and same < 1e-4 * abs(theirs.item()))


def _gives_probabilities(trial: Trial) -> bool:
    """They come from a sigmoid, or go to a loss that the labels themselves would bring to zero."""
    assert trial.logits is not None
    step: Any = trial.logits.grad_fn
    while step and step.name().startswith(_RESHAPING):
        step = step.next_functions[0][0]
    if step and step.name().startswith("Sigmoid"):
        return True
    labels = (torch.arange(trial.logits.numel()) % 2).float().reshape(trial.logits.shape)
    loss = _users_loss(trial, labels, labels)
    return loss is not None and abs(loss.item()) < 1e-3


def _users_loss(trial: Trial, logits: Tensor, y: Tensor) -> Tensor | None:
    """If the loss fails here, it tells nothing. It is tried in earnest afterwards."""
    try:
        return trial.users_loss(logits, y).mean() if trial.users_loss else None
    except Exception:
        return None
