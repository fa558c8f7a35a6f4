"""Whether a peer's new samples come from another distribution than its earlier ones.

It is the two-sample Kolmogorov-Smirnov test, on the label, on each feature, and on each feature
within each class, with Bonferroni's correction. Ties only make it more cautious.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import Mask, Vector, parse_json
from bridge_flower.common.durable import write_whole
from bridge_flower.data.samples import Dataset

LEVEL = 0.001
"""The most probability of a false alarm in one test, if the samples are independent."""
LEAST_GAP = 0.1
"""A smaller difference between two distribution functions is not worth a word."""
MOST_SAMPLES, MOST_FEATURES, MOST_CLASSES = 1000, 128, 10
ALARM, FORMAT = "drift.json", 1
"""The file that keeps the last alarm over a restart."""


class Sample(NamedTuple):
    """A few of a data set's samples, with some of their features."""

    x: Vector
    y: NDArray[Any]
    """The names of the classes, or a regression's first label."""
    features: list[str]

    @classmethod
    def of(cls, data: Dataset, chosen: Mask) -> Self:
        """`chosen` runs over the training samples, and then over any test samples."""
        rows, size = np.flatnonzero(chosen), math.prod(data.shape)
        rows = rows[_spread(len(rows), MOST_SAMPLES)]
        columns, count = _spread(size, MOST_FEATURES), len(data.train)
        parts = (data.train, rows[rows < count]), (data.test, rows[rows >= count] - count)
        x = np.concatenate([p.inputs.reshape(-1, size)[np.ix_(at, columns)] for p, at in parts])
        y = np.concatenate([part.labels[at] for part, at in parts])
        classes = np.array(data.legend.get("classes") or np.arange(data.classes), str)
        names = data.legend.get("features")
        features = [f"{names[at]!r:.40}" if names else str(at) for at in columns]
        return cls(x, classes[y] if data.classes else y[:, 0], features)

    def joined(self, later: Self) -> Self:
        """A grown schema has more features. Only those that both have can be compared."""
        features = [name for name in self.features if name in later.features]
        x = np.concatenate([s.x[:, list(map(s.features.index, features))] for s in (self, later)])
        return type(self)(x, np.concatenate([self.y, later.y]), features)

    def rows(self, kept: slice) -> Self:
        return self._replace(x=self.x[kept], y=self.y[kept])


class Drift:
    """Compares what has come lately with what was there at the start, or at the last alarm."""

    def __init__(self, first: Sample) -> None:
        self._earlier = first
        self._lately: Sample | None = None

    def add(self, new: Sample) -> str:
        """Return what has drifted, if anything has."""
        lately = self._lately.joined(new) if self._lately else new
        both, count = self._earlier.joined(lately), len(self._earlier.y)
        # A change that has just begun would drown among all that has come since the last block.
        for size in {len(lately.y), len(new.y), min(len(lately.y), MOST_SAMPLES // 8)}:
            recent = both.rows(slice(len(both.y) - size, None))
            if what := _difference(both.rows(slice(count)), recent, LEVEL / 3):
                self._earlier, self._lately = new, None
                return what
        self._lately = lately
        if len(lately.y) >= min(count, MOST_SAMPLES):
            self._earlier, self._lately = both.rows(slice(MOST_SAMPLES)), None
        return ""


def write_alarm(folder: Path, drift: str, drifted_at: float) -> None:
    stored = {"format": FORMAT, "drift": drift, "drifted_at": drifted_at}
    write_whole(folder / ALARM, json.dumps(stored).encode(), 0o600)


def read_alarm(folder: Path) -> dict[str, object]:
    """It is only a note, so one that cannot be read is dropped."""
    try:
        stored = parse_json((folder / ALARM).read_bytes())
        drift, drifted_at = str(stored["drift"]), float(stored["drifted_at"])
        is_sound = stored["format"] == FORMAT and 0 <= drifted_at <= 2**35
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return {"drift": drift, "drifted_at": drifted_at} if is_sound else {}


def _difference(earlier: Sample, later: Sample, level: float) -> str:
    tests = list(_tests(earlier, later))
    limit = math.log(2 * sum(len(names) for names, _, _ in tests) / level)
    strongest, what = limit, ""
    for names, one, other in tests:
        if len(one) and len(other) and names:
            gaps = _gaps(one, other)
            evidence = 2 * gaps.max() ** 2 * len(one) * len(other) / (len(one) + len(other))
            if gaps.max() >= LEAST_GAP and evidence > strongest:
                strongest, what = evidence, f"in {names[gaps.argmax()]}"
    return what


def _tests(earlier: Sample, later: Sample) -> Iterator[tuple[list[str], Vector, Vector]]:
    """Yield what some columns are, and their earlier and later values."""
    y, count = np.concatenate([earlier.y, later.y]), len(earlier.y)
    if y.dtype.kind == "f":
        yield ["the label"], earlier.y[:, None], later.y[:, None]
        groups = {"the lower labels": y <= np.median(y), "the higher labels": y > np.median(y)}
    else:
        classes, counts = np.unique(y, return_counts=True)
        commonest = classes[np.argsort(-counts, kind="stable")[:MOST_CLASSES]].tolist()
        groups = {f"class {name!r:.40}": y == name for name in commonest}
        shares = np.column_stack(list(groups.values()))
        yield [f"the share of {name}" for name in groups], shares[:count], shares[count:]
    yield [f"feature {name}" for name in later.features], earlier.x, later.x
    for group, rows in groups.items():
        names = [f"feature {name} within {group}" for name in later.features]
        yield names, earlier.x[rows[:count]], later.x[rows[count:]]


def _gaps(one: Vector, other: Vector) -> Vector:
    """Return, for each column, the greatest distance between the two distribution functions."""
    values = np.concatenate([one, other])
    order = values.argsort(axis=0)
    gaps = np.where(order < len(one), 1 / len(one), -1 / len(other)).cumsum(axis=0)[:-1]
    values = np.take_along_axis(values, order, axis=0)
    greatest: Vector = (abs(gaps) * (values[1:] != values[:-1])).max(axis=0)
    return greatest


def _spread(count: int, most: int) -> NDArray[np.intp]:
    """Choose at random, since even steps could fall on one column of an image."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))
