"""What every layer shares: the vector type, the user-facing error and the random streams."""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]


class ConfigError(ValueError):
    """A run cannot be set up as asked. The message is one line, and says what to change."""


class Purpose(IntEnum):
    """What a random stream is for. The numbers are part of every seeded result."""

    GRAPH = 0
    FAULTS = 1
    PARTITION = 2
    INITIAL_MODEL = 3
    BATCH = 4
    ATTACK = 5
    TEST_SAMPLE = 6


def stream(
    seed: int, purpose: Purpose, node: int = 0, round: int = 0, exchange: int = 0
) -> np.random.Generator:
    """Return a generator that depends on its arguments alone, wherever the node is placed."""
    return np.random.default_rng(np.array([seed, purpose, node, round, exchange], np.uint32))


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the mend for a word that is not known: the nearest one, or all of them."""
    known = list(known)
    near = [name for name in known if word and word in name] or get_close_matches(word, known, 1)
    return f"Did you mean {near[0]}?" if len(near) == 1 else f"Choose from {', '.join(known)}."
