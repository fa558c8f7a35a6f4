"""The learning curves' points, in bounded memory."""

import math
from collections.abc import Sequence
from typing import Generic, Literal, TypeVar

from bridge_flower.lab.watch.view import Chart, Curve

MOST_POINTS = 256
_LARGEST = 1e30

T = TypeVar("T")


class History(Generic[T]):
    """Keeps the latest item, and evenly spaced earlier ones. When it is full, it drops half."""

    def __init__(self) -> None:
        self._kept: list[T] = []
        self._latest: list[T] = []
        self._seen, self._stride = 0, 1

    def add(self, item: T) -> None:
        if len(self._kept) == MOST_POINTS:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
        due = self._seen % self._stride == 0
        self._kept += [item] * due
        self._latest, self._seen = [item] * (not due), self._seen + 1

    @property
    def items(self) -> list[T]:
        return self._kept + self._latest


def point(value: float | None) -> float | None:
    """Return a value that is short as JSON, and that a browser can draw."""
    if value is None or math.isnan(value):
        return None
    return float(f"{min(max(value, -_LARGEST), _LARGEST):.4g}")


def chart(
    title: str,
    axis: Literal["time", "round"],
    x: Sequence[float],
    curves: list[Curve],
    liars: int = 0,
) -> Chart:
    """Scale the chart so that `liars` of the nodes cannot flatten the curves of the others."""
    own = [curve for curve in curves if curve.node is not None] or curves
    values, trusted = [], []
    for column in zip(*(curve.values for curve in own), strict=True):
        found = sorted(value for value in column if value is not None)
        values += found
        trusted += found[liars : len(found) - liars]
    trusted = trusted or values or [0, 1]
    low, high = min(trusted), max(trusted)
    reach = max(high - low, abs(low), abs(high))
    percent = "acc" in title.lower() and 0 <= low <= high <= 1
    floor, ceiling = (0, 1) if percent else (low - reach, high + reach)
    near = [value for value in values if floor <= value <= ceiling] or trusted
    return Chart(title, axis, list(x), curves, min(near), max(near), percent)
