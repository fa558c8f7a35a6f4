"""A stack of torch tensors, which never leave their device. It uses torch's own operations."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bridge_flower.common import Indices, Vector
from bridge_flower.common.gpu import upload
from bridge_flower.rules.kernels import MOST_SQUARE
from bridge_flower.rules.stacks.stack import (
    VAST,
    Layers,
    NotFiniteError,
    Stack,
    check_trims,
)

_VALUES_AT_ONCE = 2**24
"""Torch wants its rows in one tensor. So many values of them are copied together at a time."""
_WHOLE = slice(None)


class TensorStack(Stack):
    """Sums over coordinates are taken in float64, where no square of a float32 is lost."""

    __slots__ = ("_unchecked",)
    _vectors: list[Any]

    def __init__(self, vectors: list[list[Tensor]], unchecked: bool) -> None:
        self._vectors, self._unchecked = vectors, unchecked

    @classmethod
    def of(cls, vectors: Iterable[Any], *, unchecked: bool = False) -> Self:
        flat = [[layer.detach().reshape(-1) for layer in vector] for vector in vectors]
        if len({tuple(map(len, vector)) for vector in flat}) != 1:
            raise ValueError("a stack needs one or more vectors of the same layout")
        return cls(flat, unchecked)

    @staticmethod
    def is_finite(layer: Any) -> bool:
        return math.isfinite(_peak(_widened(layer)))

    def __add__(self, other: Stack) -> Self:
        if not isinstance(other, TensorStack):
            raise ValueError("only stacks of the same layout can be joined")
        return type(self)(self._vectors + other._vectors, self._unchecked or other._unchecked)

    def take(self, indices: Indices) -> Self:
        return type(self)([self._vectors[index] for index in indices.tolist()], self._unchecked)

    def copy_of(self, index: int) -> Layers:
        return [layer.clone() for layer in self._vectors[index]]

    def matrix(self) -> Any:
        layers = [torch.stack(rows) for rows in zip(*self._vectors, strict=True)]
        return layers[0] if len(layers) == 1 else torch.cat(layers, dim=1)

    @classmethod
    def share_distances(cls, groups: Sequence[Sequence[Stack]]) -> None:
        """Each inbox measures its own."""

    @classmethod
    def trimmed_means(cls, trims: Sequence[Any]) -> list[Layers]:
        check_trims(trims)
        return [ranked._trimmed_mean(trim, exempt) for ranked, trim, exempt in trims]

    def _trimmed_mean(self, trim: int, exempt: Stack | None) -> Layers:
        ranked = len(self)

        def of(block: Tensor) -> Tensor:
            if not trim:
                return _mean(block)
            middle = block[:ranked].sort(dim=0).values[trim : ranked - trim]
            return _mean(torch.cat([middle, block[ranked:]]) if exempt else middle)

        return (self + exempt if exempt else self)._by_coordinate(of)

    def mean_near_median(self, count: int) -> Layers:
        def of(block: Tensor) -> Tensor:
            ranked = block.sort(dim=0).values
            median = ranked[(len(self) - 1) // 2] / 2 + ranked[len(self) // 2] / 2
            # Stable, so that a tie keeps the lower value.
            nearest = (ranked - median).abs().argsort(dim=0, stable=True)[:count]
            return _mean(ranked.gather(0, nearest))

        return self._by_coordinate(of)

    def weighted_sum(self, weights: Vector) -> Layers:
        shares = upload(weights.astype(np.float64), self._vectors[0][0].device)
        return self._by_coordinate(lambda block: shares @ block.double())

    def squared_distances(self) -> Vector:
        # By a matrix product, the distances of vectors near consensus would be rounding error.
        def of(block: Tensor) -> Tensor:
            return torch.cdist(block, block, compute_mode="donot_use_mm_for_euclid_dist").square()

        return np.minimum(self._over_coordinates(of), VAST)

    def distances_to(self, point: Layers) -> Vector:
        return np.sqrt(self._over_coordinates(lambda x, p: (x - p).square().sum(dim=1), point))

    def inner_products(self, centre: Layers, u: Layers, v: Layers) -> Vector:
        def of(block: Tensor, c: Tensor, p: Tensor, q: Tensor) -> Tensor:
            z = block - c
            rows = torch.stack([z.square().sum(dim=1), z @ p, z @ q], dim=1)
            return torch.cat([rows, torch.stack([p @ p, p @ q, q @ q])[None]])

        return self._over_coordinates(of, centre, u, v)

    def column_peaks(
        self, centre: Any, matrices: Sequence[Indices], scale: float, floor: float, b: int
    ) -> tuple[Vector, Vector]:
        """They come to the CPU in one copy, since each copy waits for the device."""
        sums = []
        for layer, table in enumerate(matrices):
            for start, height, width, by_column in table.tolist():
                span = slice(start, start + height * width)
                z = (self._block(layer, span) - centre[layer][span]).mul_(scale).square_()
                shape = (width, height) if by_column else (height, width)
                squares = z.view(-1, *shape).sum(dim=1 + by_column).double().clamp(max=MOST_SQUARE)
                scales = squares.topk(b + 1, dim=0).values[b] + floor * height
                sums += [(squares / scales).square().sum(dim=1), squares.sum(dim=1)]
        found = torch.stack(sums).cpu().numpy() if sums else np.zeros((0, len(self)))
        return found[::2], found[1::2].sum(axis=0)

    def max_differences_from(self, point: Layers) -> Vector:
        def of(block: Tensor, p: Tensor) -> Tensor:
            return (block - p).abs().amax(dim=1) if len(p) else block.sum(dim=1)

        return self._over_coordinates(of, point, join=torch.maximum)

    def _by_coordinate(self, of: Callable[[Tensor], Tensor]) -> Layers:
        result: list[Any] = [torch.empty_like(_widened(layer)) for layer in self._vectors[0]]
        for layer, span, block in self._blocks():
            result[layer][span] = of(block)
        return result

    def _over_coordinates(
        self, of: Callable[..., Tensor], *points: Any, join: Callable[..., Tensor] = torch.add
    ) -> Vector:
        total = None
        for layer, span, block in self._blocks():
            part = of(block.double(), *(point[layer][span].double() for point in points))
            total = part if total is None else join(total, part)
        assert total is not None  # a stack of tensors has a layer, and each layer a block
        return total.cpu().numpy()

    def _blocks(self) -> Iterator[tuple[int, slice, Tensor]]:
        width, peaks = max(1, _VALUES_AT_ONCE // len(self)), []
        for layer, size in enumerate(map(len, self._vectors[0])):
            for start in range(0, max(1, size), width):
                span = slice(start, start + width) if size > width else _WHOLE
                block = self._block(layer, span)
                if self._unchecked:
                    peaks.append(_peak(block))
                yield layer, span, block
        if peaks and not self.is_finite(torch.stack(peaks)):  # only now: it waits for the device
            raise NotFiniteError

    def _block(self, layer: int, span: slice) -> Tensor:
        rows = [
            vector[layer] if span is _WHOLE else vector[layer][span] for vector in self._vectors
        ]
        return torch.stack([_widened(row) for row in rows])


def _widened(layer: Tensor) -> Tensor:
    return layer.float() if layer.element_size() < 4 else layer


def _peak(values: Tensor) -> Tensor:
    """Return the greatest magnitude, or NaN if any value is. `isfinite` takes several passes."""
    peak: Tensor = torch.linalg.vector_norm(values, math.inf) if values.numel() else values.sum()
    return peak


def _mean(rows: Tensor) -> Tensor:
    """Average some rows. The sum cannot overflow, and the result lies within their range."""
    if rows.dtype == torch.float32:
        return rows.mean(dim=0, dtype=torch.float64)
    scale = 2.0 ** -math.ceil(math.log2(len(rows)))
    mean = (rows * scale).sum(dim=0) / (len(rows) * scale)
    return mean.clamp(rows.amin(dim=0), rows.amax(dim=0))
