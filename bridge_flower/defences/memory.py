"""What is remembered of each sender follows its name, when senders come and go."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from bridge_flower.common import State


def following(
    memory: State,
    start: Callable[[int], State],
    before: Sequence[Hashable],
    now: Sequence[Hashable],
) -> State:
    """Return a memory that was kept of the senders `before`, for the senders `now`.

    `start` gives the first memory for so many senders. The axes that are by sender are those that
    would start longer with one more, so no defence or algorithm has to declare them. A newcomer's
    entries are as at the start.
    """
    fresh = start(len(now))
    if list(before) == list(now):
        return fresh | memory
    larger, carried = start(len(now) + 1), fresh | memory
    earlier = {name: row for row, name in enumerate(before)}
    rows = [row for row, name in enumerate(now) if name in earlier]
    earlier_rows = [earlier[now[row]] for row in rows]
    for name in fresh.keys() & memory.keys():
        shape, old = np.shape(fresh[name]), memory[name]
        if not (by_sender := np.not_equal(np.shape(larger[name]), shape)).any():
            continue
        carried[name] = fresh[name].astype(old.dtype)
        expected = np.where(by_sender, len(before), shape), np.where(by_sender, len(now), shape)
        if (old.shape, shape) == tuple(map(tuple, expected)):  # or it is not one entry for each
            axes = list(zip(by_sender, shape, strict=True))
            to, source = (
                np.ix_(*(chosen if each else range(length) for each, length in axes))
                for chosen in (rows, earlier_rows)
            )
            carried[name][to] = old[source]
    return carried
