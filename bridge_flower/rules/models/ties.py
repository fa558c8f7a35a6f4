"""Tied weights: two keys that are one array. They stay one, even if an attacker's differ."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from bridge_flower.common.gpu import is_tensor
from bridge_flower.rules.models.parts import Parts, kind_of

Ties = Mapping[Hashable, Hashable]
"""From each tied key to the first key of its array."""


def common_ties(models: Sequence[Parts]) -> Ties:
    """Return the keys that are equal in most of the models: all that a message keeps of a tie."""
    counts = Counter(pair for parts in models for pair in _equal_pairs(parts))
    return dict(pair for pair, count in counts.items() if 2 * count > len(models))


def ties_in_memory(models: Sequence[Parts]) -> Ties:
    """Return the common ties that some model really holds as one array."""
    aliases = {pair for parts in models if len(parts.specs) > 1 for pair in parts.aliases()}
    return dict(aliases & common_ties(models).items()) if aliases else {}


def _equal_pairs(parts: Parts) -> Iterator[tuple[Hashable, Hashable]]:
    firsts: dict[Hashable, Hashable] = {}
    for key, values in parts.arrays.items():
        if kind_of(values) == "f":
            first = firsts.setdefault((parts.specs[key], _fingerprint(values)), key)
            if first != key and (values == parts.arrays[first]).all():
                yield key, first


def _fingerprint(values: Any) -> Hashable:
    if is_tensor(values):
        return float(values.double().sum())
    return bytes(values.flat[:: max(1, values.size // 8)].tobytes())
