"""The rows of a model, such as an embedding's, that few clients train and that a rule discards.

To a rule that keeps what most clients agree on, the few clients that hold a rare word are
outliers. That word is then never learnt, and a score over all the samples hardly shows it.
"""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from bridge_flower.common import Vector

Model = Mapping[str, Vector]
Who = TypeVar("Who")
_Marks = defaultdict[tuple[str, int], Any]
"""By array and axis, a flag for each row."""

_UNTOUCHED = 0.05
"""A client that moves a row by less than this share of the largest move has not trained it.
Weight decay alone moves every row a little."""
_KEPT = 0.01
"""A rule that keeps less than this share of the mean's move has discarded it."""
_ROUNDING = 1e-5
"""A move under this share of a typical row's length is no training."""
_BY_CHANCE = 0.01
"""In this share of the rare rows, the clients' moves may just cancel out."""


class RareRows(Generic[Who]):
    """Follows some rounds without an attack, and what each rule makes of the same models.

    A layer with one input for each word holds the words in its columns, so these count too.
    """

    def __init__(self, outputs_last: Container[tuple[int, ...]] = ()) -> None:
        """In a kernel of one of these shapes, the first two axes are places and not channels."""
        self._outputs_last = outputs_last
        self._trained, self._common = _Marks(bool), _Marks(bool)
        self._kept: dict[Who, _Marks] = defaultdict(lambda: _Marks(bool))

    def add(self, models: Sequence[Model], aggregates: Mapping[Who, Model]) -> None:
        """Take in a round: the clients' models, and what each rule made of them."""
        for name in models[0]:
            sent = np.array([model[name] for model in models])
            usual = np.median(sent, axis=0)  # what a client sends that leaves a row alone
            mean = (offsets := sent - usual).mean(axis=0, dtype=float)
            axes = range(usual.ndim if usual.size else 0)
            for axis in axes[-2:] if usual.shape in self._outputs_last else axes[:2]:
                moves = np.sqrt([_dots(offset, offset, axis) for offset in offsets])
                trainers = (moves > _UNTOUCHED * moves.max(axis=0)).sum(axis=0)
                wanted = _dots(mean, mean, axis)
                self._trained[name, axis] |= _trained(usual, mean, axis)
                self._common[name, axis] |= 2 * trainers >= len(models)
                for who, model in aggregates.items():
                    kept = abs(_dots(model[name] - usual, mean, axis))
                    self._kept[who][name, axis] |= kept > _KEPT * wanted

    def lost_by(self, who: Who) -> dict[str, int]:
        """Return, by array, how many rows a few clients trained and the rule never let move."""
        counts: dict[str, int] = {}
        for (name, axis), kept in self._kept[who].items():
            rare = self._trained[name, axis] & ~self._common[name, axis]
            if (lost := int((rare & ~kept).sum())) > _BY_CHANCE * rare.sum():
                counts[name] = max(lost, counts.get(name, 0))
        return counts


def _trained(rows: Vector, move: Vector, axis: int) -> Vector:
    """Say of each row whether a move is more than rounding, or than shrinking by weight decay."""
    lengths, moved = _dots(rows, rows, axis), _dots(move, move, axis)
    if rows.size > len(lengths):  # a single number can only grow or shrink
        moved -= _dots(rows, move, axis) ** 2 / np.where(lengths > 0, lengths, 1)
    return np.asarray(moved > _ROUNDING**2 * lengths.mean())


def _dots(one: Vector, other: Vector, axis: int) -> Vector:
    """Return the dot product of each pair of rows, or for axis 1 of columns."""
    others = tuple(each for each in range(one.ndim) if each != axis)
    return np.asarray(np.multiply(one, other, dtype=float).sum(axis=others))
