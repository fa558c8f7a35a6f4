"""What every layer shares: the vector type, the user-facing error and the random streams."""

import pkgutil
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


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
    ALGORITHM = 7
    EDGES = 8
    DELIVERY = 9
    LINKS = 10


def stream(
    seed: int, purpose: Purpose, node: int = 0, round: int = 0, exchange: int = 0
) -> np.random.Generator:
    """Return a generator that depends on its arguments alone, wherever the node is placed."""
    return np.random.default_rng(np.array([seed, purpose, node, round, exchange], np.uint32))


def spelled(name: str) -> str:
    """Return the one spelling of a key or a name: lower case, with hyphens."""
    return name.strip().lower().replace("_", "-")


def load_users(what: str, name: str) -> Any:
    """Return what `module:name` names, from an installed module or one in the working directory."""
    if (here := str(Path.cwd())) not in sys.path:  # as for `python`, though last
        sys.path.append(here)
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the user's code, which may raise anything
        raise ConfigError(
            f"Cannot load {what} {name!r} ({type(error).__name__}: {error}). "
            "Name it as module:name, with the module in this folder or installed."
        ) from error


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the mend for a word that is not known: the nearest one, or all of them."""
    known = list(known)
    near = [name for name in known if word and word in name] or get_close_matches(word, known, 1)
    return f"Did you mean {near[0]}?" if len(near) == 1 else f"Choose from {', '.join(known)}."
