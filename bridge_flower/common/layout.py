"""Where a model's arrays lie in its flat vector, and which way round its weights are stored."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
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
"""A weight of two or more dimensions, its biases, and the smaller arrays that come next."""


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
        outputs-last, as Keras has it. The last weight is no embedding, and speaks for itself. One
        without biases is outputs-last if it takes the outputs of the weight before it that way.
        """
        shapes, weights = self.shapes, _weights(self.shapes)
        first, last = (_with_biases(shapes, self._biases_at, axis) for axis in (0, -1))
        fed = _fed(shapes, -1)
        if first or last:
            found = last | fed if len(last) > len(first) else (last - first) & {weights[-1]}
        else:  # a pair of LoRA's matrices fits both ways
            is_chain = fed and fed == set(weights[1:]) and weights[1] not in _fed(shapes, 0)
            found = set(weights if is_chain else ())
        parts = enumerate(zip(self.places, shapes, strict=True))
        return [Part(place, shape, k in found) for k, (place, shape) in parts if math.prod(shape)]

    @cached_property
    def layers(self) -> list[Layer]:
        layers, parts = list[Layer](), list(self.parts)
        for k, (biases, weight) in enumerate(pairwise(self.parts) if self._biases_at < 0 else ()):
            if len(weight.shape) > 1 and biases.shape == (weight.outputs,):
                parts[k : k + 2] = weight, biases
        for part in parts:
            if len(part.shape) > 1 or not layers:
                layers.append([])
            layers[-1].append(part)
        return layers

    @cached_property
    def _biases_at(self) -> int:
        """1 if biases follow their weight, and -1 if they precede it, as JAX's sorted keys do.

        A layer's biases are also as long as the next one's inputs, so all that fits is counted.
        """
        shapes, weights = self.shapes, _weights(self.shapes)

        def fit(side: int) -> int:
            return max(len(_with_biases(shapes, side, a)) + len(_fed(shapes, a)) for a in (0, -1))

        leading = _with_biases(shapes, -1, 0) | _with_biases(shapes, -1, -1)
        return -1 if weights and weights[0] in leading and fit(-1) > fit(1) else 1

    @property
    def size(self) -> int:
        return int(self.parts[-1].place.stop) if self.parts else 0


@lru_cache(maxsize=16)
def _cached(shapes: tuple[Shape, ...]) -> Layout:
    return Layout(shapes)


def _weights(shapes: Sequence[Shape]) -> list[int]:
    return [k for k, shape in enumerate(shapes) if len(shape) > 1]


def _with_biases(shapes: Sequence[Shape], side: int, axis: int) -> set[int]:
    """Return the weights that have biases on this side, if this axis counts their outputs."""
    beside = dict(enumerate(shapes, -side))
    return {k for k in _weights(shapes) if beside.get(k) == (shapes[k][axis],)}


def _fed(shapes: Sequence[Shape], axis: int) -> set[int]:
    """Return the weights with an input for each output of the one before, likewise."""
    inputs = -2 if axis else 1
    return {k for j, k in pairwise(_weights(shapes)) if shapes[k][inputs] == shapes[j][axis]}
