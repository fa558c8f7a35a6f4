"""What every rule shares: taking models apart, dropping bad ones, and the least neighbourhood."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self, TypeVar, cast

import numpy as np

from bridge_flower.options import check_options
from bridge_flower.rules.containers import Parts
from bridge_flower.rules.npy import MalformedError
from bridge_flower.rules.stack import Layers, Stack
from bridge_flower.rules.ties import Ties, ties_in_memory

Model = TypeVar("Model")

logger = logging.getLogger("bridge_flower.rules")


@dataclass(frozen=True)
class Rule(ABC):
    """Screens vectors of which up to `b` may be arbitrary.

    A rule states its two least sizes and its two formulas; the rest is inherited.
    """

    b: int

    def __post_init__(self) -> None:
        if isinstance(self.b, bool) or not isinstance(self.b, Integral) or self.b < 0:
            raise ValueError(f"b is a number of faults, 0 or more; got {self.b!r}")
        object.__setattr__(self, "b", int(self.b))
        check_options(self)

    @abstractmethod
    def _least_neighbours(self, b: int) -> int: ...

    @abstractmethod
    def _least_vectors(self, b: int) -> int: ...

    @abstractmethod
    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers: ...

    @abstractmethod
    def _aggregate(self, vectors: Stack, b: int) -> Layers: ...

    @property
    def min_neighbours(self) -> int:
        """The fewest neighbours with which a node can screen for `b` faults."""
        return self._least_neighbours(self.b)

    @property
    def min_vectors(self) -> int:
        """The fewest vectors that a server can aggregate with `b` faults among them."""
        return self._least_vectors(self.b)

    def __call__(self, own: Model, neighbours: Iterable[Any]) -> Model:
        """Screen as a node does: `own` is trusted, and gives the result its form.

        Malformed and non-finite neighbours are dropped. If that leaves too few for any `b`,
        the result is a copy of `own`.
        """
        neighbours = list(neighbours)
        self._require(len(neighbours), self.min_neighbours, "neighbours")
        mine = _trusted(own)
        good = _admitted(mine, neighbours)
        stack = Stack.of(parts.layers for parts in [mine, *good])
        rows = np.arange(len(stack))
        dropped = len(neighbours) - len(good)
        screened = screen(self, stack.take(rows[:1]), stack.take(rows[1:]), dropped)
        ties = ties_in_memory([mine, *good])
        return cast(Model, mine.rebuild(screened or stack.copy_of(0), mine.buffers, ties))

    def aggregate(self, vectors: Iterable[Model]) -> Model:
        """Aggregate as a server does: no vector is trusted.

        The result has the form that most of the vectors share. Those of another form, and those
        that are not finite, are dropped. Raises `ValueError` if that leaves too few for any `b`.
        """
        vectors = list(vectors)
        self._require(len(vectors), self.min_vectors, "vectors")
        like = commonest(vectors)
        good = _admitted(like, vectors) if like else []
        result = like and aggregate(
            self, like, good, len(vectors) - len(good), ties_in_memory(good)
        )
        if result is None:
            raise ValueError(
                f"only {len(good)} of {len(vectors)} vectors are well formed and finite, "
                f"which is too few for {self!r}"
            )
        return cast(Model, result)

    def _with_b(self, b: int) -> Self:
        return replace(self, b=b)

    def _keyed(self, key: Sequence[int]) -> Self:
        """Return the rule for one use in a run. A rule that draws at random is seeded by `key`."""
        return self

    def _require(self, given: int, least: int, what: str) -> None:
        if given < least:
            raise ValueError(
                f"{self!r} needs {least} {what}; got {given}. Lower b, or give it more {what}."
            )


def screen(rule: Rule, own: Stack, neighbours: Stack, dropped: int) -> Layers | None:
    """Screen valid vectors, after `dropped` bad ones. Return None if there are too few."""
    b = usable_b(rule.b, rule._least_neighbours, len(neighbours), dropped)
    return None if b is None else rule._screen(own, neighbours, b)


def aggregate(
    rule: Rule, like: Parts, models: Sequence[Parts], dropped: int, ties: Ties
) -> Any | None:
    """Aggregate the models that `like` admitted. Return None if there are too few."""
    b = usable_b(rule.b, rule._least_vectors, len(models), dropped)
    if b is None:
        return None
    layers = rule._aggregate(Stack.of(parts.layers for parts in models), b)
    # The lower median is one of the values sent, so it is exact in any integer type.
    buffers = {
        key: np.sort([parts.arrays[key] for parts in models], axis=0)[(len(models) - 1) // 2]
        for key in like.buffers
    }
    return like.rebuild(layers, buffers, ties)


def commonest(models: Iterable[Any]) -> Parts | None:
    """Return the first model of the form that most share, or None if none is readable."""
    readable = []
    for model in models:
        with suppress(MalformedError):
            readable.append(Parts.of(model))
    forms = Counter(frozenset(parts.specs.items()) for parts in readable)
    if not forms:
        return None
    [(form, _)] = forms.most_common(1)
    alike = [parts for parts in readable if frozenset(parts.specs.items()) == form]
    [(packing, _)] = Counter(parts.packing for parts in alike).most_common(1)
    return next(parts for parts in alike if parts.packing == packing)


def usable_b(b: int, least: Callable[[int], int], valid: int, dropped: int) -> int | None:
    """Lower `b` only as far as `valid` vectors require. Each dropped one was surely a fault."""
    return next((c for c in range(b, max(b - dropped, 0) - 1, -1) if least(c) <= valid), None)


def _trusted(own: Any) -> Parts:
    try:
        return Parts.of(own)
    except MalformedError as error:
        raise TypeError(f"own must be an array or tensor, or hold only such: {error}") from None


def _admitted(like: Parts, models: list[Any]) -> list[Parts]:
    good = []
    for index, model in enumerate(models):
        try:
            good.append(like.admit(model))
        except MalformedError as error:
            logger.warning("Dropped vector %d: %s.", index, error)
    return good
