"""All that some nodes need to go on from where they are."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import Clock, State

TALLIES = ("bytes_sent", "dropped", "missing", "unscreened")
"""What a host counts, over its honest nodes."""


@dataclass(frozen=True)
class Snapshot:
    states: dict[int, State]
    clock: Clock
    tally: Counter[str]

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return it as named arrays, for a file or a message.

        An entry whose shape differs by node, as one with a row for each neighbour does, is stored
        end to end: with its lengths or, if other axes differ too, with its shapes.
        """
        states = list(self.states.values())
        arrays = {
            "nodes": np.array(list(self.states)),
            "clock": np.array([self.clock.round, self.clock.exchange]),
            **{f"tally.{name}": np.array(self.tally[name]) for name in TALLIES},
        }
        for name in states[0]:
            entries = [state[name] for state in states]
            if len({entry.shape for entry in entries}) == 1:
                arrays[f"state.{name}"] = np.stack(entries)
                continue
            if len({entry.shape[1:] for entry in entries}) > 1:
                arrays[f"shapes.{name}"] = np.array([entry.shape for entry in entries])
                entries = [entry.ravel() for entry in entries]
            arrays[f"state.{name}"] = np.concatenate(entries)
            arrays[f"lengths.{name}"] = np.array([len(entry) for entry in entries])
        return arrays

    @classmethod
    def of(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        states: dict[int, State] = {node: {} for node in arrays["nodes"].tolist()}
        for key, array in arrays.items():
            if (name := key.removeprefix("state.")) == key:
                continue
            if (lengths := arrays.get(f"lengths.{name}")) is None:
                entries = [array[row, ...] for row in range(len(array))]
            else:
                entries = np.split(array, lengths.cumsum()[:-1])
            if (shapes := arrays.get(f"shapes.{name}")) is not None:
                entries = list(map(np.reshape, entries, shapes))
            for state, entry in zip(states.values(), entries, strict=True):
                state[name] = entry
        tally = Counter({name: arrays[f"tally.{name}"].item() for name in TALLIES})
        return cls(states, Clock(*arrays["clock"].tolist()), tally)
