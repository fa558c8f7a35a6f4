"""Large snapshots and data sets of a simulation, which stay in Ray's object store.

Flower copies a message and a context several times on their way. The store holds one copy on each
machine that needs it, and a process reads arrays there in place.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from bridge_flower.flower.client import running_ray
from bridge_flower.flower.records import record_of, views_of
from bridge_flower.runtime.snapshot import Snapshot

LARGE = 2**24
"""Bytes. The record of a larger snapshot holds only its name in the store."""
_NAME = "stored as"


@cache
def shared_actor(kind: type) -> Any:
    """Return the run's one Ray actor of a class. It lasts while a handle does, so this is kept."""
    actor = sys.modules["ray"].remote(kind)
    return actor.options(name=kind.__name__, get_if_exists=True, num_cpus=0).remote()


class _Index:
    """A Ray actor. It holds references, each in a list so that Ray does not put its value there."""

    def __init__(self) -> None:
        self._references: dict[str, list[Any]] = {}

    def put(self, name: str, reference: list[Any]) -> None:
        self._references[name] = reference

    def get(self, name: str, make: Callable[[], object] | None) -> list[Any]:
        if make and name not in self._references:
            self._references[name] = [sys.modules["ray"].put(make())]
        return self._references[name]


def stored(name: str, make: Callable[[], object] | None = None) -> Any:
    """Return a value of the run, whose arrays are read-only. Of many that ask, one has it made."""
    [reference] = running_ray().get(shared_actor(_Index).get.remote(name, make))
    return running_ray().get(reference)


def record_snapshot(snapshot: Snapshot, name: str) -> ArrayRecord:
    """A later snapshot of the same name may take this one's place."""
    size = sum(each.nbytes for state in snapshot.states.values() for each in state.values())
    if size < LARGE or not (ray := running_ray()):
        return record_of(snapshot.arrays())
    ray.get(shared_actor(_Index).put.remote(name, [ray.put(snapshot)]))
    return record_of({_NAME: np.frombuffer(name.encode(), np.uint8)})


def read_snapshot(records: Iterable[ArrayRecord], *, copy: bool) -> Snapshot:
    """Join the snapshots of some hosts. Unless they are copied, the arrays are read-only."""
    parts: list[Snapshot] = [
        stored(arrays[_NAME].tobytes().decode()) if _NAME in arrays else Snapshot.of(arrays)
        for arrays in map(views_of, records)
    ]
    states = {
        node: {key: each.copy() for key, each in state.items()} if copy else state
        for node, state in sorted(pair for part in parts for pair in part.states.items())
    }
    return Snapshot(states, parts[0].clock, sum((part.tally for part in parts), Counter()))
