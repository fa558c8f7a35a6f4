"""A snapshot as a Flower record. For a large one, the record only says where on the shelf it is."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from flwr.app import ArrayRecord

from bridge_flower.flower.app import shelf
from bridge_flower.flower.records import record_of, views_of
from bridge_flower.runtime.snapshot import Snapshot

LARGE = 2**24
"""Bytes."""
_SHELVED = "shelved"


def record_snapshot(snapshot: Snapshot, name: str) -> ArrayRecord:
    """A later snapshot of the same name may take this one's place."""
    size = sum(each.nbytes for state in snapshot.states.values() for each in state.values())
    if size < LARGE or not shelf.is_there():
        return record_of(snapshot.arrays())
    shelf.keep(name, snapshot)
    return record_of({_SHELVED: np.frombuffer(name.encode(), np.uint8)})


def read_snapshot(records: Iterable[ArrayRecord], *, copy: bool) -> Snapshot:
    """Join the snapshots of some hosts. Unless they are copied, the arrays are read-only."""
    parts: list[Snapshot] = [
        shelf.find(arrays[_SHELVED].tobytes().decode())
        if _SHELVED in arrays
        else Snapshot.of(arrays)
        for arrays in map(views_of, records)
    ]
    states = {
        node: {key: each.copy() for key, each in state.items()} if copy else state
        for node, state in sorted(pair for part in parts for pair in part.states.items())
    }
    return Snapshot(states, parts[0].clock, sum((part.tally for part in parts), Counter()))
