"""Weights by `num-examples`, which a node may make up, and the rules that can use them."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import ConfigError, State, Vector
from bridge_flower.defences.base import Combined, Setting
from bridge_flower.defences.inbox import Inbox
from bridge_flower.defences.memoryless import ByRule
from bridge_flower.rules import GeometricMedian, Median, TrimmedMean
from bridge_flower.rules.stacks.stack import Layers, Stack
from bridge_flower.server.reports.round import LARGEST_CLAIM
from bridge_flower.server.tally import logger

Weights = NDArray[np.int64]
"""Whole numbers, so that sums are exact: a rounding error's share of 1e38 would ruin the model."""

_VALUES_AT_ONCE = 2**18


def checked_share(share: Any, rule: Any) -> float | None:
    if share is None:
        return None
    if not isinstance(share, Real) or not 0 < float(share) < 0.5:
        raise ConfigError(f"max_share is {share!r:.60}. Give a number above 0 and below 0.5.")
    if type(rule) not in (TrimmedMean, Median, GeometricMedian):
        raise ConfigError(
            f"{rule!r} has no weighted form that is known to be safe. Leave max_share out, or "
            "use GeometricMedian, Median or TrimmedMean."
        )
    if not rule.b and type(rule) is not TrimmedMean:
        name = type(rule).__name__
        raise ConfigError(f"max_share limits the weight of b nodes. Give b, as in {name}(b=2).")
    return float(share)


def capped(claims: Sequence[Any], b: int, share: float) -> Weights:
    """Cut the claims off at the highest cap that leaves any b of them at most `share` of the sum.

    If even equal weights give them more, the weights are equal.
    """
    weights = np.array([_whole(claim) for claim in claims], np.int64)
    low, high = 1, int(weights.max())
    while low < high:  # the share of the b largest never falls as the cap rises
        cap = (low + high + 1) // 2
        trial = np.minimum(weights, cap)
        if _heaviest(trial, b) <= share * trial.sum():
            low = cap
        else:
            high = cap - 1
    return np.minimum(weights, low)


@dataclass(frozen=True)
class Weighted(ByRule):
    """A rule for one round, in which a vector counts as often as its capped weight."""

    claims: Sequence[Any]
    """By the senders' positions."""
    share: float

    def combine(self, memory: State, inbox: Inbox, setting: Setting) -> Combined:
        b = inbox.faults(self.rule.b, self.rule._least_vectors)
        claims = [self.claims[position] for position in inbox.positions]
        return Combined(None if b is None else self._aggregate(inbox.neighbours, claims, b), {})

    def _aggregate(self, vectors: Stack, claims: Sequence[Any], b: int) -> Layers:
        if b > self.share * len(vectors):
            logger.warning(
                "Used equal weights: %d of %d replies are already more than max_share=%g.",
                *(b, len(vectors), self.share),
            )
        weights = capped(claims, b, self.share)
        if isinstance(self.rule, TrimmedMean):
            return _trimmed_mean(vectors, weights, _heaviest(weights, b))
        point = _trimmed_mean(vectors, weights, (int(weights.sum()) - 1) // 2)
        if isinstance(self.rule, GeometricMedian):
            for _ in range(self.rule.iterations):
                pulls = weights / np.maximum(vectors.distances_to(point), self.rule.smoothing)
                if pulls.any():  # or every distance has overflowed
                    point = vectors.mean(pulls)
        return point


def _whole(claim: Any) -> int:
    """A claim that is missing, or is not a number of at least 1, counts as 1."""
    usable = isinstance(claim, int | float | np.integer | np.floating) and claim >= 1
    return round(min(claim, LARGEST_CLAIM)) if usable else 1


def _heaviest(weights: Weights, count: int) -> int:
    return int(np.sort(weights)[::-1][:count].sum())


def _trimmed_mean(vectors: Stack, weights: Weights, trim: int) -> Layers:
    """Take `trim` of the weight off each end of every coordinate, and average what is left."""
    step = max(1, _VALUES_AT_ONCE // len(vectors))
    means = [np.empty_like(layer) for layer in vectors[0]]
    for layer, mean in enumerate(means):
        for start in range(0, len(mean), step):
            block = slice(start, start + step)
            columns = [vectors[row][layer][block] for row in range(len(vectors))]
            mean[block] = _trim_rows(np.stack(columns, axis=1), weights, trim)
    return means


def _trim_rows(values: Vector, weights: Weights, trim: int) -> Vector:
    order, total = values.argsort(axis=1), weights.sum()
    ends = np.clip(weights[order].cumsum(axis=1), trim, total - trim)
    shares = np.diff(ends, axis=1, prepend=trim) / (total - 2 * trim)
    means: Vector = (shares * np.take_along_axis(values, order, axis=1)).sum(axis=1)
    return means
