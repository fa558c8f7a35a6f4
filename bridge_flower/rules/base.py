"""What every rule shares: taking models apart, dropping bad ones, and the least neighbourhood."""

import copy
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np

from bridge_flower.common.gpu import is_tensor, library_of
from bridge_flower.common.npy import MalformedError
from bridge_flower.common.options import check_options
from bridge_flower.rules.models.parts import Parts, gpu_of
from bridge_flower.rules.models.ties import Ties, ties_in_memory
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.rules.stacks.stack import Layers, NotFiniteError, Stack

Model = TypeVar("Model")
Outcome = TypeVar("Outcome")
Who = TypeVar("Who", bound=Hashable)
Shapes = Sequence[tuple[int, ...]]
"""The shapes of the arrays that lie end to end in a vector."""
Case = tuple[Stack, Stack, int]
"""One node's own vector, its neighbours', and the `b` to screen them with."""

logger = logging.getLogger("bridge_flower.rules")


@dataclass(frozen=True)
class Rule(ABC):
    """The base class of the aggregation rules, which tolerate up to `b` Byzantine vectors.

    A node screens its neighbours' models by calling the rule, and a server uses `aggregate`. A
    model is a NumPy array, a torch tensor, a list or mapping of them such as a `state_dict`, or a
    Flower `ArrayRecord`. All its floating-point arrays together are screened as one vector.

    To write a rule of your own, subclass `CustomRule`.

    Args:
        b: The number of Byzantine neighbours to tolerate, 0 or more.

    Raises:
        ValueError: If `b` or an option is of the wrong type, or out of its range.
    """

    b: int
    _validates: ClassVar[bool] = False
    """Whether its first pass notices NaN and infinity in any vector, so that no other need look."""
    _takes_tensors: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        cls._validates = vars(cls).get("_validates", False)  # its first pass may be another

    def __post_init__(self) -> None:
        if isinstance(self.b, bool) or not isinstance(self.b, Integral) or self.b < 0:
            raise ValueError(f"b is a number of faults, 0 or more; got {self.b!r}")
        object.__setattr__(self, "b", int(self.b))
        check_options(self)

    @abstractmethod
    def _least_neighbours(self, b: int) -> int:
        """Return the fewest neighbours with which a node can screen for `b` faults."""

    def _least_vectors(self, b: int) -> int:
        """Return the fewest vectors that a server can aggregate with `b` faults among them."""
        return 2 * b + 1

    @abstractmethod
    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        """Apply the formula of a node, given at least `_least_neighbours(b)` neighbours."""

    @abstractmethod
    def _aggregate(self, vectors: Stack, b: int) -> Layers:
        """Apply the formula of a server, given at least `_least_vectors(b)` vectors."""

    def _screen_all(self, cases: Sequence[Case]) -> list[Layers]:
        """Screen for many nodes. A rule may override this to do so faster, with the same bits."""
        return [self._screen(*case) for case in cases]

    @property
    def min_neighbours(self) -> int:
        """The fewest neighbours with which a node can screen for `b` faults."""
        return self._least_neighbours(self.b)

    @property
    def min_vectors(self) -> int:
        """The fewest vectors that a server can aggregate with `b` faults among them."""
        return self._least_vectors(self.b)

    def __call__(self, own: Model, neighbours: Iterable[Any]) -> Model:
        """Screen the neighbours' models as a node does, which trusts its own.

        A neighbour with other keys, shapes or dtypes than `own`, or with NaN or infinity, is
        dropped and logged. If that leaves too few, `b` is lowered as far as needed, by at most the
        number dropped.

        Args:
            own: The node's own model.
            neighbours: The neighbours' models, or one array with a row for each.

        Returns:
            A new model with the kind, keys, shapes, dtypes and device of `own`. It is a copy of
                `own` if too few neighbours are left even for the lowered `b`.

        Raises:
            ValueError: If fewer than `min_neighbours` neighbours are given.
            TypeError: If `own` is not a model.
        """
        neighbours = list(neighbours)
        self._require(len(neighbours), self.min_neighbours, "neighbours")
        mine = _trusted(own, gpu_of(own) if self._takes_tensors else None)

        def attempt(good: dict[int, Parts], unchecked: bool) -> Layers | None:
            b = usable_b(self.b, self._least_neighbours, len(good), len(neighbours) - len(good))
            if b is None:
                return None
            stack = stack_of((p.layers for p in [mine, *good.values()]), unchecked=unchecked)
            rows = np.arange(len(stack))
            return self._shaped(mine.shapes)._screen(stack.take(rows[:1]), stack.take(rows[1:]), b)

        screened, good = validated(
            self._validates, partial(_admitted, mine), dict(enumerate(neighbours)), attempt
        )
        layers = screened or stack_of([mine.layers]).copy_of(0)
        ties = ties_in_memory([mine, *good.values()])
        return cast(Model, mine.rebuild(layers, mine.buffers, ties))

    def aggregate(self, vectors: Iterable[Model]) -> Model:
        """Aggregate models as a server does, which trusts none of them.

        The keys, shapes and dtypes that most of the models share are taken to be right. A model
        with others, or with NaN or infinity, is dropped and logged. If that leaves too few, `b` is
        lowered as far as needed, by at most the number dropped.

        Args:
            vectors: The models, or one array with a row for each.

        Returns:
            A new model, of the form that most of them share.

        Raises:
            ValueError: If fewer than `min_vectors` models are given, or if too few are left even
                for the lowered `b`.
        """
        vectors = list(vectors)
        self._require(len(vectors), self.min_vectors, "vectors")
        result, good = None, dict[int, Parts]()
        if like := commonest(vectors, self._takes_tensors):

            def attempt(admitted: dict[int, Parts], unchecked: bool) -> Any | None:
                models, dropped = list(admitted.values()), len(vectors) - len(admitted)
                if (b := usable_b(self.b, self._least_vectors, len(models), dropped)) is None:
                    return None
                stack = stack_of((p.layers for p in models), unchecked=unchecked)
                layers = self._shaped(like.shapes)._aggregate(stack, b)
                return rebuilt(like, layers, models, ties_in_memory(models))

            result, good = validated(
                self._validates, partial(_admitted, like), dict(enumerate(vectors)), attempt
            )
        if result is None:
            raise ValueError(
                f"only {len(good)} of {len(vectors)} vectors are well formed and finite, "
                f"which is too few for {self!r}"
            )
        return cast(Model, result)

    def _with_b(self, b: int) -> Self:
        vars(other := copy.copy(self))["b"] = b  # a user's rule may have a constructor of its own
        return other

    def _keyed(self, key: Sequence[int]) -> Self:
        """Return the rule for one use in a run. A rule that draws at random is seeded by `key`."""
        return self

    def _shaped(self, shapes: Shapes) -> Self:
        """Return the rule for one model. Most rules need only its flat vector."""
        return self

    def _require(self, given: int, least: int, what: str) -> None:
        if given < least:
            raise ValueError(
                f"{self!r} needs {least} {what}; got {given}. Lower b, or give it more {what}."
            )


class Pooled(Rule):
    """A node pools its own vector with its neighbours', as a server would. Most must be honest."""

    def _least_neighbours(self, b: int) -> int:
        return max(1, 2 * b)

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        return self._aggregate(neighbours + own, b)


def validated(
    validates: bool,
    admit: Callable[[Mapping[Who, Any], bool], dict[Who, Parts]],
    models: Mapping[Who, Any],
    attempt: Callable[[dict[Who, Parts], bool], Outcome | None],
) -> tuple[Outcome | None, dict[Who, Parts]]:
    """Return what `attempt` makes of the models that are well formed and finite, and those models.

    A rule that `validates` as it screens is first given them unchecked, which saves a pass. Both
    functions are told whether they are.
    """
    if validates:
        alike = admit(models, True)
        with suppress(NotFiniteError):
            if (outcome := attempt(alike, True)) is not None:
                return outcome, alike
        models = {who: parts.source for who, parts in alike.items()}
    good = admit(models, False)
    return attempt(good, False), good


def rebuilt(like: Parts, layers: Layers, models: Sequence[Parts], ties: Ties) -> Any:
    """Return a model of these layers, with the median buffers of those that `like` admitted."""
    buffers = {key: _lower_median([parts.arrays[key] for parts in models]) for key in like.buffers}
    return like.rebuild(layers, buffers, ties)


def commonest(models: Iterable[Any], on_gpu: bool = False) -> Parts | None:
    """Return the first model of the form that most share, or None if none is readable."""
    readable = []
    for model in models:
        with suppress(MalformedError):
            readable.append(Parts.of(model, gpu_of(model) if on_gpu else None))
    forms = Counter(frozenset(parts.specs.items()) for parts in readable)
    if not forms:
        return None
    [(form, _)] = forms.most_common(1)
    alike = [parts for parts in readable if frozenset(parts.specs.items()) == form]
    [(packing, _)] = Counter(parts.packing for parts in alike).most_common(1)
    return next(parts for parts in alike if parts.packing == packing)


def usable_b(b: int, least: Callable[[int], int], valid: int, dropped: int) -> int | None:
    """Lower `b` only as far as `valid` vectors require. Each dropped one was surely a fault."""
    if least(b) <= valid:
        return b
    return next((c for c in range(b, max(b - dropped, 0) - 1, -1) if least(c) <= valid), None)


def _lower_median(arrays: list[Any]) -> Any:
    """It is one of the values sent, so it is exact in any integer type."""
    stacked = library_of(arrays[0]).stack(arrays)
    ranked = stacked.sort(dim=0).values if is_tensor(stacked) else np.sort(stacked, axis=0)
    return ranked[(len(arrays) - 1) // 2]


def _trusted(own: Any, device: Any) -> Parts:
    try:
        return Parts.of(own, device)
    except MalformedError as error:
        raise TypeError(f"own must be an array or tensor, or hold only such: {error}") from None


def _admitted(like: Parts, models: Mapping[int, Any], unchecked: bool) -> dict[int, Parts]:
    good = {}
    for index, model in models.items():
        try:
            good[index] = like.admit(model, unchecked=unchecked)
        except MalformedError as error:
            logger.warning("Dropped vector %d: %s.", index, error)
    return good
