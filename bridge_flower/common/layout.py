"""Where a model's arrays lie in its flat vector, and which way round its weights are stored."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from bridge_flower.common import Vector

Shape = tuple[int, ...]


class Part(NamedTuple):
    """One array of the model."""

    place: slice
    shape: Shape
    outputs_last: bool
    """Whether it is a weight whose last axis counts the outputs. In torch, the first one does."""

    @property
    def outputs(self) -> int:
        return self.shape[-1 if self.outputs_last else 0] if self.shape else 1

    def matrix(self, vectors: Vector) -> Vector:
        """Return the array in each of some vectors, as (…, outputs, inputs). It is not a copy."""
        values, rows = vectors[..., self.place], vectors.shape[:-1]
        if self.outputs_last:
            return values.reshape(*rows, -1, self.outputs).swapaxes(-1, -2)
        return values.reshape(*rows, self.outputs, -1)


Layer = list[Part]
"""A weight of two or more dimensions, and the smaller arrays after it, such as its biases."""


@dataclass(frozen=True)
class Layout:
    shapes: tuple[Shape, ...] = ()
    """Those of the arrays that lie end to end in the vector. Empty if they are unknown."""
    statistics: Sequence[slice] = field(default=(), compare=False)
    """The places that are measured and not learnt, such as a running variance."""
    names: Sequence[str] = field(default=(), compare=False)
    """Those of the arrays. A built-in model has none."""

    @staticmethod
    def of(shapes: Iterable[Sequence[int]]) -> "Layout":
        return _cached(tuple(map(tuple, shapes)))

    @staticmethod
    def named(shapes: Mapping[str, Sequence[int]]) -> "Layout":
        """The names tell where the running statistics of torch's BatchNorm lie."""
        plain = Layout.of(shapes.values())
        names = (name for name, shape in shapes.items() if math.prod(shape))
        measured = "running_mean", "running_var"
        pairs = zip(names, plain.parts, strict=True)
        statistics = [part.place for name, part in pairs if name.endswith(measured)]
        return Layout(plain.shapes, statistics, list(shapes))

    @cached_property
    def places(self) -> list[slice]:
        """Where each array lies, the empty ones too."""
        ends = list(accumulate(map(math.prod, self.shapes)))
        return list(map(slice, [0, *ends], ends))

    def split(self, vectors: Any) -> list[Any]:
        """Return the arrays in a vector, or in each of some, in NumPy or torch. None is a copy."""
        pairs, rows = zip(self.places, self.shapes, strict=True), vectors.shape[:-1]
        return [vectors[..., place].reshape((*rows, *shape)) for place, shape in pairs]

    @cached_property
    def parts(self) -> list[Part]:
        """The arrays that are not empty.

        Only the length of the biases tells how a weight is stored, and not even that if it is
        square, or is an embedding before a norm. So most weights must say that the model is stored
        outputs-last, as Keras has it. The last weight is no embedding, and speaks for itself.
        """
        pairs = list(zip(self.shapes, [*self.shapes[1:], ()], strict=False))
        first, last = (
            [len(shape) > 1 and biases == (shape[axis],) for shape, biases in pairs]
            for axis in (0, -1)
        )
        final = max((k for k, shape in enumerate(self.shapes) if len(shape) > 1), default=0)
        most, parts = sum(last) > sum(first), []
        for k, shape in enumerate(self.shapes):
            outputs_last = last[k] and (most or (k == final and not first[k]))
            if math.prod(shape):
                parts.append(Part(self.places[k], shape, outputs_last))
        return parts

    @cached_property
    def layers(self) -> list[Layer]:
        layers = list[Layer]()
        for part in self.parts:
            if len(part.shape) > 1 or not layers:
                layers.append([])
            layers[-1].append(part)
        return layers

    @property
    def size(self) -> int:
        return int(self.parts[-1].place.stop) if self.parts else 0


@lru_cache(maxsize=16)
def _cached(shapes: tuple[Shape, ...]) -> Layout:
    return Layout(shapes)
