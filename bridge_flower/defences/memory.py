"""What is remembered of each sender follows its name, when senders come and go."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from bridge_flower.common import Mask, State


def sender_axes(start: Callable[[int], State], senders: int) -> dict[str, Mask]:
    """Return the entries that are kept by sender, and for each which of its axes are.

    `start` gives the first memory for so many senders. The axes are those that would start longer
    with one more, so no defence or algorithm has to declare them.
    """
    fresh, larger = start(senders), start(senders + 1)
    axes = {name: np.not_equal(np.shape(fresh[name]), np.shape(larger[name])) for name in fresh}
    return {name: by_sender for name, by_sender in axes.items() if by_sender.any()}


def following(
    memory: State,
    start: Callable[[int], State],
    before: Sequence[Hashable],
    now: Sequence[Hashable],
) -> State:
    """Return a memory that was kept of the senders `before`, for the senders `now`.

    A newcomer's entries are as at the start.
    """
    fresh = start(len(now))
    if list(before) == list(now):
        return fresh | memory
    carried, kept_by_sender = fresh | memory, sender_axes(start, len(now))
    earlier = {name: row for row, name in enumerate(before)}
    rows = [row for row, name in enumerate(now) if name in earlier]
    earlier_rows = [earlier[now[row]] for row in rows]
    for name in kept_by_sender.keys() & memory.keys():
        shape, old, by_sender = np.shape(fresh[name]), memory[name], kept_by_sender[name]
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
