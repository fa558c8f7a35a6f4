"""A host: some nodes in one process. Every engine and overlay steps its nodes by this class."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bridge_flower.algorithms.base import StepContext
from bridge_flower.common import Clock, Packet, State, Vector
from bridge_flower.common.gpu import download, upload
from bridge_flower.runtime.channels.base import Channel
from bridge_flower.runtime.channels.sparse import Change
from bridge_flower.runtime.snapshot import Snapshot
from bridge_flower.runtime.stepper import Stepper
from bridge_flower.topology.graph import Neighbourhood

_INBOXES_AT_ONCE = 64
"""On a sparse graph. More would live long enough to set off full garbage collections."""


@dataclass
class Host:
    """It keeps the nodes' states. The channel gives each its inbox, and the stepper its step."""

    stepper: Stepper
    neighbourhoods: Mapping[int, Neighbourhood]
    channel: Channel = field(default_factory=Channel)
    states: dict[int, State] = field(default_factory=dict)
    notes: dict[int, State] = field(default_factory=dict)
    """What the channel remembers of each node."""
    clock: Clock = field(default_factory=Clock)
    tally: Counter[str] = field(default_factory=Counter)

    # A run that overflows is reported once, as diverged, and not by every operation.
    @np.errstate(all="ignore")
    def start(self, node: int, w: Vector) -> None:
        degree = len(self.neighbourhoods[node].senders)
        self.states[node] = self.stepper.start(node, w, self.clock.round, degree)
        self.notes[node] = self.channel.start(self, node)

    @np.errstate(all="ignore")
    def send(self) -> dict[int, Packet]:
        """Return what each node sends in the coming exchange."""
        return self.channel.send(self)

    @np.errstate(all="ignore")
    def changes(self) -> dict[int, Change]:
        """Return how that changes their public copies, under `compression=sparse`."""
        return self.channel.changes(self)

    @np.errstate(all="ignore")
    def step(self, remote: Mapping[int, Packet]) -> None:
        """Complete one exchange, given the packets of the neighbours on other hosts."""
        steps, algorithm = self.channel.deliver(self, remote), self.stepper.algorithm
        for node, state, inbox in self.stepper.advance_all(steps, self._inboxes_at_once):
            self.states[node] = state
            if algorithm.communicates and self.channel.is_honest(node):
                self.tally["unscreened"] += inbox.unscreened
        self.clock = algorithm.after(self.clock)

    @np.errstate(all="ignore")
    def work_ahead(self) -> None:
        """Have a lone node do the part of its step that needs no packet, while those travel."""
        node, *others = self.states
        if not others and self.channel.learns(node, self.clock.round):
            self.stepper.work_ahead(node, self.clock.round, self.states[node])

    @np.errstate(all="ignore")
    def vector(self, node: int) -> Vector:
        """Return what the algorithm has a node send in the coming exchange."""
        return self.channel.vector(self, node)

    def like(self) -> Vector:
        """Return the packet that the first node would send if it were honest."""
        node = next(iter(self.states))
        return download(self.channel.wrapped(self, node, self.vector(node)))

    def context(self, node: int, clock: Clock | None = None) -> StepContext:
        degree = len(self.neighbourhoods[node].senders)
        return self.stepper.context(node, clock or self.clock, self.states[node], degree)

    def snapshot(self) -> Snapshot:
        states = {
            node: {name: download(array) for name, array in (state | self.notes[node]).items()}
            for node, state in self.states.items()
        }
        return Snapshot(states, self.clock, self.tally.copy())

    def restore(self, snapshot: Snapshot) -> None:
        """An entry that an earlier release did not store is as at a start from the stored model."""
        self.states, self.notes = {}, {}
        self.clock, self.tally = snapshot.clock, snapshot.tally.copy()
        entries = set[str]()  # all nodes have the same, and a start may cost a gradient
        for node in self.neighbourhoods:
            stored = self.stepper.completed(snapshot.states[node])
            self.states[node], self.notes[node] = {}, {}
            if not (entries and entries <= stored.keys()):
                self.start(node, stored["w"])
                entries = {*self.states[node], *self.notes[node]}
            for name, entry in stored.items():
                if name.startswith(self.channel.noted):
                    self.notes[node][name] = entry
                else:
                    self.states[node][name] = upload(entry, self.stepper.gpu)

    @property
    def _inboxes_at_once(self) -> int:
        """Where most pairs of vectors meet in some inbox, all should share their distances."""
        pairs = sum(len(each.senders) ** 2 for each in self.neighbourhoods.values())
        return len(self.states) if pairs >= len(self.states) ** 2 else _INBOXES_AT_ONCE
