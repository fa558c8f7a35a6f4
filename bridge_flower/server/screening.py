"""How a server makes one vector of those that its clients sent.

The vectors are ordered by a hash of them all, so the result does not depend on Flower's random node
ids, and no node can choose its place.
"""

import copy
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
from bridge_flower.defences.memoryless import RuleDefence
from bridge_flower.defences.trusted import TrustedObjective
from bridge_flower.rules import Median, Rule, TrimmedMean
from bridge_flower.rules.stacks.stack import Layers, Stack
from bridge_flower.rules.tolerance import any_minority
from bridge_flower.server.sampling import Sample

FAR = 4.0
"""A vector is far out beyond so many median distances from the coordinate-wise median."""
_SELDOM = 0.05
"""A rule that needs over 2b + 1 vectors gets as high a b as a sample allows, provided that at most
this share of the rounds hold more attackers."""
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
    screening: "Screening"
    """What gave this."""


@dataclass(frozen=True)
class Screening:
    """A server's defence, and the detector before it. Its user keeps their memory."""

    defence: Defence | None
    judge: Defence | None = None
    by_content: bool = True
    """Whether the vectors are put in `content_order`, or else stay in the order of the inbox."""
    attackers: int = 0
    """How many a sample holds in all but rare rounds, if that is fewer than the federation has."""
    min_vectors: int = 1
    """What the algorithm needs that takes the place of a missing defence."""

    @property
    def rule(self) -> Rule:
        """What says how many senders may be Byzantine, and screens the rest of their replies."""
        return _rule_of(self.defence)

    @property
    def least_clients(self) -> int:
        """With fewer, no round could be screened."""
        if not self.defence:
            return self.min_vectors
        return max(self.defence.min_vectors, 2 * max(self.rule.b, self.attackers) + 1)

    @property
    def least_sample(self) -> int:
        """The fewest worth asking, if there are so many."""
        return max(self.least_clients, least_sample(self.rule) if self.defence else 0)

    @property
    def chain(self) -> Defence:
        then: Defence = _WithQuorum(self)
        then = Chain(_Overrun(self.rule), then) if self.attackers else then
        return Chain(self.judge, then) if self.judge else then

    def on(self, sample: Sample | None) -> "Screening":
        """Return the screening of a random sample, where this is that of the whole federation."""
        whole = self.rule.b
        if not (self.defence and sample) or (most := sample.attackers(whole)) == whole:
            return self
        for b in range(most, min(most, sample.attackers(whole, _SELDOM)) - 1, -1):
            if (defence := _with_b(self.defence, b)).min_vectors <= sample.size:
                break
        return replace(self, defence=defence, attackers=most)

    def enough(self, sample: Sample) -> int:
        """Return how many clients to draw: the sample's size, or the next that can be screened."""
        sizes = range(max(sample.size, 1), sample.pool)
        fitting = (n for n in sizes if n >= self.on(sample._replace(size=n)).least_sample)
        return next(fitting, sample.pool)

    def least_heard(self, inbox: Inbox) -> int:
        """Return how many vectors the defence needs, given how many an inbox has rejected."""
        assert self.defence
        rule, dropped = self.rule, len(inbox.rejected)
        lowered = rule._least_vectors(rule.b - _known_faults(rule, dropped))
        least = lowered if isinstance(self.defence, RuleDefence) else self.defence.min_vectors
        majority = Median(self.attackers) if self.attackers else rule
        return max(least, quorum(majority, inbox.asked, dropped))

    def screen(
        self,
        memory: State,
        inbox: Inbox,
        number: int,
        layout: Layout,
        trusted: TrustedObjective | None = None,
    ) -> Outcome:
        """Screen a round, whose `number` counts from 1 as a strategy's does."""
        if self.judge and len(inbox) < quorum(self.rule, inbox.asked, len(inbox.rejected)):
            # A score is relative, so it says nothing when the attackers could be the majority.
            inbox = inbox.take(_NOBODY)
        inbox, setting = self._ordered(inbox), Setting(Clock(number - 1), layout, [number], trusted)
        untrusted = replace(inbox, own=inbox.own.take(_NOBODY))
        model, changes, excluded = self.chain.combine(memory, untrusted, setting)
        heard = inbox if excluded is None else self._ordered(inbox.without(excluded))
        return Outcome(model, changes, heard, self)

    def _ordered(self, inbox: Inbox) -> Inbox:
        return inbox.take(content_order(inbox.neighbours)) if self.by_content else inbox


@dataclass(frozen=True)
class _WithQuorum(Defence):
    """A node can fall back on its own vector. A server needs a majority of honest ones."""

    screening: Screening

    def start(self, layout: Layout, senders: int) -> State:
        defence = self.screening.defence
        return defence.start(layout, senders) if defence else {}

    def combine(self, memory: State, inbox: Inbox, setting: Setting) -> Combined:
        defence = self.screening.defence
        if not defence or len(inbox) < self.screening.least_heard(inbox):
            return Combined(None, {})
        return defence.combine(memory, inbox, setting)


@dataclass(frozen=True)
class _Overrun(Defence):
    """Excludes the vectors that lie far out, in the rare round that has more than a rule allows.

    No minority can move the median or the median distance far. So however many of them attack, the
    rule meets at most b far vectors. Bounding its result instead would leave its memory open.
    """

    rule: Rule

    def combine(self, memory: State, inbox: Inbox, setting: Setting) -> Combined:
        allowed = self.rule.b - _known_faults(self.rule, len(inbox.rejected))
        if len(inbox) <= 2 * allowed + 2:  # a minority is no more than that
            return Combined(None, {})
        distances = inbox.neighbours.distances_to(inbox.neighbours.median())
        far = distances / FAR > np.sort(distances)[len(inbox) // 2]
        return Combined(None, {}, far if far.sum() > allowed else None)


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
    if isinstance(defence, RuleDefence):
        return defence.rule
    return TrimmedMean(0) if defence and not defence.screens else Median(getattr(defence, "b", 0))


def _with_b(defence: Defence, b: int) -> Defence:
    if isinstance(defence, RuleDefence):
        return replace(defence, rule=defence.rule._with_b(b))
    vars(other := copy.copy(defence))["b"] = b
    return other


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
    return b"".join(sha256(download(layer).data).digest() for layer in vector)
