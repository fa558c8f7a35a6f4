"""A task's file is imported under a fixed seed, so that every process draws the same there."""

import importlib.util
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import numpy as np

from bridge_flower.common import load_users
from bridge_flower.tasks.torch_state import generator_states, seeded

_LEFT: dict[str, tuple[Any, Any]] = {}
"""For each file, the state in which its import left Python's and NumPy's generator, or None."""


def imported(name: str) -> Any:
    """Return what `module:name` names."""
    with seeded(0):
        count, before = len(sys.modules), generator_states()
        found = load_users("task", name)
        if len(sys.modules) > count:
            _, *changed = (was != now for was, now in zip(before, generator_states(), strict=True))
            _LEFT[_source(name)] = (
                random.getstate() if changed[0] else None,
                np.random.get_state() if changed[1] else None,
            )
    return found


@contextmanager
def following_import(name: str, seed: int) -> Iterator[None]:
    """Seed the generators, but go on with those of Python and NumPy if the file has seeded them."""
    pythons, numpys = _LEFT.get(_source(name), (None, None))
    with seeded(seed):
        if pythons:
            random.setstate(pythons)
        if numpys:
            np.random.set_state(numpys)
        yield


def imported_again(name: str) -> Any:
    """Run the file once more under another seed, to show what it draws. None if it cannot be."""
    source, _, attribute = name.rpartition(":")
    spec: Any
    if source.endswith(".py"):
        spec = importlib.util.spec_from_file_location(__name__, _source(name))
    else:
        spec = getattr(sys.modules.get(source), "__spec__", None)
    if source == "__main__" or spec is None or getattr(spec, "_initializing", False):
        return None  # it is the program that has started this run
    try:
        with seeded(1):
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return attrgetter(attribute)(module)
    except Exception:  # some files can run only once, such as one that registers an operator
        return None


def _source(name: str) -> str:
    source = name.rpartition(":")[0]
    return os.path.abspath(source) if source.endswith(".py") else source  # noqa: PTH100
