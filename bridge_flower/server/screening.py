"""How a server makes one vector of those that its clients sent."""

from collections import Counter
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from bridge_flower.common import Clock, ConfigError, Indices, State
from bridge_flower.common.gpu import download
from bridge_flower.common.layout import Layout
from bridge_flower.defences.base import Chain, Combined, Defence, Setting
from bridge_flower.defences.inbox import Inbox
from bridge_flower.defences.memoryless import ByRule
from bridge_flower.defences.trusted import Trusted
from bridge_flower.rules import Median, Rule, TrimmedMean
from bridge_flower.rules.stacks.stack import Layers, Stack
from bridge_flower.rules.tolerance import any_minority

_NOBODY = np.empty(0, np.intp)
_SAMPLE = 64
"""About how many values of each layer are hashed. Hashing all would cost more than screening."""


class Outcome(NamedTuple):
    model: Layers | None
    """None if too few vectors came."""
    memory: State
    """The entries that change."""
    heard: Inbox
    """The senders that the strategy may hear, in the order in which it gets them."""


@dataclass(frozen=True)
class Screening:
    """A server's defence, and the detector before it. Its user keeps their memory."""

    defence: Defence | None
    judge: Defence | None = None
    by_content: bool = True
    """Whether the vectors are put in `content_order`, or else stay in the order of the inbox."""

    @property
    def rule(self) -> Rule:
        """What says how many senders may be Byzantine, and screens the rest of their replies."""
        return _rule_of(self.defence)

    @property
    def least_sample(self) -> int:
        return max(least_sample(self.rule), self.defence.min_vectors if self.defence else 0)

    @property
    def chain(self) -> Defence:
        then = _WithQuorum(self.defence)
        return Chain(self.judge, then) if self.judge else then

    def screen(
        self,
        memory: State,
        inbox: Inbox,
        number: int,
        layout: Layout,
        trusted: Trusted | None = None,
    ) -> Outcome:
        """Screen a round, whose `number` counts from 1 as a strategy's does."""
        if self.judge and len(inbox) < quorum(self.rule, inbox.asked, len(inbox.rejected)):
            # A score is relative, so it says nothing when the attackers could be the majority.
            inbox = inbox.take(_NOBODY)
        inbox, setting = self._ordered(inbox), Setting(Clock(number - 1), layout, [number], trusted)
        untrusted = replace(inbox, own=inbox.own.take(_NOBODY))
        model, changes, excluded = self.chain.combine(memory, untrusted, setting)
        heard = inbox if excluded is None else self._ordered(inbox.without(excluded))
        return Outcome(model, changes, heard)

    def _ordered(self, inbox: Inbox) -> Inbox:
        return inbox.take(content_order(inbox.neighbours)) if self.by_content else inbox


@dataclass(frozen=True)
class _WithQuorum(Defence):
    """A node can fall back on its own vector. A server needs a majority of honest ones."""

    defence: Defence | None

    def start(self, layout: Layout, senders: int) -> State:
        return self.defence.start(layout, senders) if self.defence else {}

    def combine(self, memory: State, inbox: Inbox, setting: Setting) -> Combined:
        if not self.defence or len(inbox) < least_heard(self.defence, inbox):
            return Combined(None, {})
        return self.defence.combine(memory, inbox, setting)


def least_heard(defence: Defence, inbox: Inbox) -> int:
    """Return how many vectors a defence needs, given how many an inbox has rejected."""
    rule, dropped = _rule_of(defence), len(inbox.rejected)
    lowered = rule._least_vectors(rule.b - _known_faults(rule, dropped))
    least = lowered if isinstance(defence, ByRule) else defence.min_vectors
    return max(least, quorum(rule, inbox.asked, dropped))


def least_sample(rule: Rule) -> int:
    """Return the fewest nodes worth asking."""
    return max(rule.min_vectors, 2 * rule.b + 1, 3 * any_minority(rule))


def quorum(rule: Rule, asked: int, dropped: int = 0) -> int:
    """Return how many usable replies it takes for the Byzantine nodes to be a minority of them."""
    if any_minority(rule):
        return asked // 2 + 1
    return 2 * (rule.b - _known_faults(rule, dropped)) + 1


def checked_rule(rule: object) -> Rule:
    if not isinstance(rule, Rule):
        raise ConfigError(f"rule must be a rule such as Robust(b=2); got {rule!r:.60}.")
    return rule


def _known_faults(rule: Rule, dropped: int) -> int:
    """Up to b bad replies are surely the faults. More cannot all be, so attackers may remain."""
    return dropped if dropped <= rule.b else 0


def _rule_of(defence: Defence | None) -> Rule:
    """Another defence has the median with its `b`, which without one tolerates any minority."""
    if isinstance(defence, ByRule):
        return defence.rule
    return TrimmedMean(0) if defence and not defence.screens else Median(getattr(defence, "b", 0))


def content_order(vectors: Stack) -> Indices:
    """Order the rows by their contents alone. Equal vectors stay in the order given.

    Krum's ties, Bucketing's groups and the rounding of a sum all depend on the order, and Flower's
    node ids are drawn afresh for each run. Sorting by a value or a hash of each model would let an
    attacker choose its place. So each place depends on a hash of all the models together, which a
    node cannot compute without seeing the others' replies.
    """
    samples = [_sample(vectors[row]) for row in range(len(vectors))]
    counts = Counter(samples)
    marks = [
        sample if counts[sample] == 1 else _digest(vectors[row])
        for row, sample in enumerate(samples)
    ]
    salt = sha256(b"".join(sorted(marks))).digest()
    places = [sha256(salt + mark).digest() for mark in marks]
    return np.array(sorted(range(len(places)), key=places.__getitem__), np.intp)


def _sample(vector: Layers) -> bytes:
    return b"".join([download(layer[:: len(layer) // _SAMPLE or 1]).tobytes() for layer in vector])


def _digest(vector: Layers) -> bytes:
    return b"".join(sha256(download(layer).tobytes()).digest() for layer in vector)
