"""`rules.Robust` with its memory, at a node or a server. docs/robust.md gives the reasons."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bridge_flower.common import State
from bridge_flower.common.gpu import download
from bridge_flower.common.layout import Layout
from bridge_flower.defences.base import Case, Combined, Defence, Setting
from bridge_flower.defences.inbox import Inbox
from bridge_flower.defences.memoryless import ByRule
from bridge_flower.rules import Rule
from bridge_flower.rules.robust import Robust, weigh
from bridge_flower.rules.stacks.stack import flattened, split_like

LAST, SPREAD, RECORD = "robust.last", "robust.spread", "robust.record"
"""Its last result, the widest spread so far, and the senders' records."""


@dataclass(frozen=True)
class RobustWithMemory(ByRule):
    takes_trusted = True

    def start(self, layout: Layout, senders: int) -> State:
        return {LAST: np.zeros(0, np.float32), SPREAD: np.zeros(1), RECORD: np.zeros((senders, 3))}

    def combine(self, memory: State, inbox: Inbox, setting: Setting) -> Combined:
        from bridge_flower.defences import records  # numba loads at first use

        if (b := inbox.faults(self.rule.b, self.rule._least_neighbours)) is None:
            return Combined(None, {})
        pool = inbox.neighbours + inbox.own if len(inbox.own) else inbox.neighbours
        has_last = len(memory[LAST]) == sum(map(len, pool[0]))
        origin = split_like(memory[LAST], pool[0]) if has_last else pool.trimmed_mean(b)
        everyone = download(memory[RECORD]).copy()
        record = everyone[inbox.positions].T.copy()
        if setting.trusted and has_last:
            records.add_help(record, setting.trusted.rises(origin, inbox.neighbours))

        standing = np.ones(len(pool))  # a node never doubts itself
        standing[: len(inbox)] = records.standing_of(record, b)
        widest = float(memory[SPREAD][0])
        weighed = weigh(pool, origin, setting.layout, b, standing, widest)
        weights, spread, from_mean, from_origin = weighed
        if has_last:
            records.add_work(record, standing, weights, from_mean, from_origin, b)
        del origin  # with a large model, each copy counts
        everyone[inbox.positions], last = record.T, flattened(pool.mean(weights))
        changes = {LAST: last, SPREAD: np.array([spread]), RECORD: everyone}
        return Combined(split_like(last, pool[0]), changes)

    def combine_all(self, cases: Sequence[Case]) -> list[Combined]:
        return Defence.combine_all(self, cases)


def as_defence(given: Rule | Defence) -> Defence:
    """Return the defence that a rule stands for where there is somewhere to keep a memory."""
    if type(given) is Robust:
        return RobustWithMemory(given)
    return ByRule(given) if isinstance(given, Rule) else given
