"""From the user's samples, in one part or several, to a data set."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import ConfigError, Mask
from bridge_flower.common.text import plain_text
from bridge_flower.data.own_data import TEST, TRAIN, check_alike
from bridge_flower.data.samples import Dataset, Labels, Samples

CLASSIFICATION, REGRESSION = "classification", "regression"
MULTI_LABEL, MULTI_OUTPUT = "multi-label", "multi-output"
"""Problems for a task: several answers of yes or no for a sample, or several classes."""
FEW = 20
"""Labels that are whole numbers, with so few values, are taken for classes."""
MAX_CLASSES = 10_000
SITE = "/"
"""Starts the name of a part that is no file, so that a site may be called `train` or `test`."""


def assemble(source: object, parts: dict[str, Samples], problem: str, test_share: float) -> Dataset:
    """Join the parts: `train`, or one for each node; and `test`, or else a share of each."""
    y, names = labels_of(source, joined_labels(source, parts), problem)
    if len(names) == 1:
        raise _class_count(source, 1)
    data = split(parts, y, names, lambda count: held_out(count, test_share))
    if (test_share and data.test is data.train) or not len(data.train):
        raise ConfigError(f"{source} has too few samples both to train and to test on.")
    return data


def joined_labels(source: object, parts: dict[str, Samples]) -> NDArray[Any]:
    check_alike(source, parts)
    return np.concatenate([part.labels for part in parts.values()])


def split(
    parts: dict[str, Samples], y: Labels, classes: list[str], held_of: Callable[[int], Mask]
) -> Dataset:
    """Join the parts under their labels `y`. With nothing to test on, the training rows serve."""
    x = np.concatenate([part.inputs for part in parts.values()])
    tested = {
        name: np.full(len(part), name == TEST) if TEST in parts else held_of(len(part))
        for name, part in parts.items()
    }
    held = np.concatenate(list(tested.values()))
    sizes = {n.removeprefix(SITE): int((~mask).sum()) for n, mask in tested.items() if n != TEST}
    rows = np.split(np.arange(sum(sizes.values())), np.cumsum(list(sizes.values()))[:-1])
    white = next(iter(parts.values())).white
    train = Samples(x[~held], y[~held], white)
    return Dataset(
        train,
        Samples(x[held], y[held], white) if held.any() else train,
        len(classes),
        owners={} if TRAIN in parts else dict(zip(sizes, rows, strict=False)),
        legend={"classes": classes} if classes else {},
    )


def in_natural_order(name: str) -> list[str | int]:
    pieces = re.split("([0-9]{1,100})", name.casefold())
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def numbered(texts: NDArray[Any]) -> tuple[NDArray[np.int64], list[str]]:
    """Number some texts in alphabetical order, however each is typed, and return their names."""
    spellings, inverse = np.unique(texts, return_inverse=True)
    folded = [plain_text(text) for text in spellings.tolist()]
    _, first, merged = np.unique(folded, return_index=True, return_inverse=True)
    return merged[inverse].astype(np.int64), spellings[first].tolist()


def places_among(texts: NDArray[Any], names: Sequence[str]) -> NDArray[np.int64]:
    """Return the place of each text among some names, however it is typed, or else -1."""
    places = {plain_text(name): place for place, name in enumerate(names)}
    spellings, inverse = np.unique(texts, return_inverse=True)
    return np.array([places.get(plain_text(t), -1) for t in spellings.tolist()], np.int64)[inverse]


def held_out(count: int, share: float) -> Mask:
    """Choose the test samples: the same for every seed, and never the only one."""
    return np.random.default_rng(0).permutation(count) < min(round(share * count), count - 1)


def labels_of(source: object, y: NDArray[Any], problem: str) -> tuple[Labels, list[str]]:
    """Return the labels as a model learns them, and the names of the classes, if any."""
    text = y.dtype.kind not in "biuf"
    if problem == REGRESSION and text:
        raise ConfigError(f"The labels of {source} are text, which problem=regression cannot fit.")
    if problem == REGRESSION or not (problem == CLASSIFICATION or text or _look_like_classes(y)):
        return y.astype(np.float32), []
    if y.shape[1] > 1:
        raise ConfigError(f"{source} has {y.shape[1]} labels for each sample. Give one class each.")
    if text:
        classes, names = numbered(y.ravel().astype(np.dtypes.StringDType()))
    else:
        values, classes = np.unique(y.ravel(), return_inverse=True)
        names = [f"{value:.15g}" for value in values.tolist()]
    if len(names) > MAX_CLASSES:
        raise _class_count(source, len(names))
    return classes.astype(np.int64), names


def _class_count(source: object, count: int) -> ConfigError:
    return ConfigError(
        f"The labels of {source} have {count:,} value{'s' * (count > 1)}, and there must be from "
        f"2 to {MAX_CLASSES:,} classes. Check label and problem."
    )


def _look_like_classes(y: NDArray[Any]) -> bool:
    if y.shape[1] > 1 or ((values := np.unique(y).astype(np.float64)) % 1).any():
        return False
    counted = values[0] in (0, 1) and values[-1] - values[0] + 1 == len(values)
    return bool(len(values) <= FEW or (counted and len(y) >= 5 * len(values)))
