"""A built-in model's vector under another growth of its schema."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.common.layout import Layout
from bridge_flower.data.schema import CLASS, Schema

Shapes = Sequence[tuple[int, ...]]


def shapes_under(shapes: Shapes, features: int, classes: int) -> list[tuple[int, ...]]:
    """The first array has a column for each feature, and the last two a row for each class.

    With 0 for either, that side stays as it is.
    """
    changed = [list(shape) for shape in shapes]
    changed[0][1] = features or changed[0][1]
    changed[-2][0] = changed[-1][0] = classes or changed[-1][0]
    return list(map(tuple, changed))


def stage_of(size: int, shapes: Shapes, schema: Schema) -> Schema | None:
    """Return a schema as it was when its model, which now has these shapes, had this size."""
    features, classes, added = schema.width, len(schema.classes), schema.added
    for count in range(len(added), -1, -1):
        if sum(map(math.prod, shapes_under(shapes, features, classes))) == size:
            return schema.with_only(added[:count])
        if count and added[count - 1][0] == CLASS:
            classes -= 1
        else:
            features -= 1
    return None


@dataclass(frozen=True)
class Resizing:
    """It keeps the numbers of each class and value that both schemas have, bit for bit.

    A new class starts as the mean of the first ones, so its score is never above the highest. A new
    value starts as a missing cell, which it has counted as so far. So no prediction changes. The
    map is linear, with weights that are not negative, so it also serves for a momentum, a tracker
    or a mean of squares, and peers that agreed before it agree after it.
    """

    before: Schema
    after: Schema
    shapes: Shapes
    """Of the model under either."""

    def layout(self, schema: Schema) -> Layout:
        return Layout.of(shapes_under(self.shapes, schema.width, len(schema.classes)))

    def fits(self, array: object) -> TypeGuard[Vector]:
        """Say whether each row of an array is one or more of the earlier vectors, end to end."""
        if not (isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size):
            return False
        return bool(array.ndim) and not array.shape[-1] % self.layout(self.before).size

    def __call__(self, array: Vector) -> Vector:
        if self.before == self.after:
            return array
        vectors = array.reshape(-1, self.layout(self.before).size)
        return np.concatenate(list(map(self._vector, vectors))).reshape(*array.shape[:-1], -1)

    def _vector(self, w: Vector) -> Vector:
        arrays = self.layout(self.before).split(w)
        if self.before.added_values != self.after.added_values:
            arrays[0] = self._by_feature(arrays[0])
        if self.before.classes != self.after.classes:
            arrays[-2:] = map(self._by_class, arrays[-2:])
        return np.concatenate([array.ravel() for array in arrays])

    def _by_feature(self, weights: Vector) -> Vector:
        first, missing, start = self.before.first, {}, 0
        for column in first.columns:
            shares = column.moments().mean
            block = weights[:, start : (start := start + len(shares))]
            missing[column.name] = (block * shares).sum(axis=1).astype(weights.dtype)
        known = dict(zip(self.before.added_values, weights.T[start:], strict=True))
        added = [known.get(value, missing[value[0]]) for value in self.after.added_values]
        return np.column_stack([weights[:, :start], *added])

    def _by_class(self, rows: Vector) -> Vector:
        known = dict(zip(self.before.classes, rows, strict=True))
        mean = rows[: len(self.before.first.classes)].mean(axis=0)
        return np.stack([known.get(name, mean) for name in self.after.classes])
