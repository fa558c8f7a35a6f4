"""What a defence is: a pure pair of `start` and `combine`, with explicit memory.

A node, the simulated server and `Screened` all make the one call `defence.combine`. Whoever makes
it keeps the memory: in a node's state or a strategy's attributes, and so in their checkpoints. A
white-box attacker makes the same call, and throws the new memory away.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bridge_flower.common import Clock, Mask, State
from bridge_flower.common.layout import Layout
from bridge_flower.common.options import check_options
from bridge_flower.defences.inbox import Inbox
from bridge_flower.defences.trusted import TrustedObjective
from bridge_flower.rules.stacks.stack import Layers


class Setting(NamedTuple):
    """What a defence knows of an exchange, apart from its memory and the inbox."""

    clock: Clock
    layout: Layout
    key: Sequence[int] = ()
    """A seed for whatever it draws at random."""
    trusted: TrustedObjective | None = None


Case = tuple[State, Inbox, Setting]
"""The arguments of one call of `Defence.combine`."""


class Combined(NamedTuple):
    model: Layers | None
    """None if too few vectors came, or if the defence only judges the senders."""
    memory: State
    """The entries that change."""
    excluded: Mask | None = None
    """The senders of the inbox whom nothing after this defence should hear."""


class Defence(ABC):
    """Combines the senders' models, given what is remembered of them.

    At a node, `inbox.own` holds the node's own vector. At a server it is empty, since a server
    trusts no vector. One instance serves many nodes, and is never told which are Byzantine.
    """

    screens = True
    """False for a plain mean, in whose place an app's strategy gets its clients' own models."""
    takes_trusted = False
    """Whether it uses `Setting.trusted`. Trusted samples for one that does not are refused."""

    def __post_init__(self) -> None:
        check_options(self)

    @property
    def takes_tensors(self) -> bool:
        """Whether the vectors may be torch's, as they are on a GPU. Then so may the memory be."""
        return False

    @property
    def min_neighbours(self) -> int:
        """The fewest neighbours that a node needs."""
        return 1

    @property
    def min_vectors(self) -> int:
        """The fewest clients that a server needs."""
        return self.min_neighbours

    def start(self, layout: Layout, senders: int) -> State:
        """Return the first memory, as arrays under names that no algorithm uses.

        An axis with an entry for each of the `senders` is indexed by `inbox.positions`. When the
        senders change, `memory.following` moves such entries along with their names.
        """
        return {}

    @abstractmethod
    def combine(self, memory: State, inbox: Inbox, setting: Setting) -> Combined:
        """The memory may hold other entries too. Its arrays are replaced, and never written to."""

    def combine_all(self, cases: Sequence[Case]) -> list[Combined]:
        """Combine for many nodes. Override this to do so faster, with the same bits."""
        return [self.combine(*case) for case in cases]


@dataclass(frozen=True)
class Chain(Defence):
    """One defence judges the senders, and the next gets those that are not excluded."""

    judge: Defence
    then: Defence

    @property
    def takes_tensors(self) -> bool:
        return self.judge.takes_tensors and self.then.takes_tensors

    @property
    def min_neighbours(self) -> int:
        return self.then.min_neighbours

    @property
    def min_vectors(self) -> int:
        return self.then.min_vectors

    def start(self, layout: Layout, senders: int) -> State:
        return self.judge.start(layout, senders) | self.then.start(layout, senders)

    def combine(self, memory: State, inbox: Inbox, setting: Setting) -> Combined:
        _, judged, excluded = self.judge.combine(memory, inbox, setting)
        model, changes, more = self.then.combine(memory, inbox.without(excluded), setting)
        if more is not None:
            excluded = np.zeros(len(inbox), bool) if excluded is None else excluded.copy()
            excluded[~excluded] = more
        return Combined(model, judged | changes, excluded)
