"""`rules.Robust` with its memory, at a node or a server. docs/robust.md gives the reasons."""

from dataclasses import dataclass

import numpy as np

from bridge_flower.common import State, Vector
from bridge_flower.common.gpu import download
from bridge_flower.common.layout import Layout
from bridge_flower.defences.base import Combined, Defence, Setting
from bridge_flower.defences.inbox import Inbox
from bridge_flower.defences.memoryless import ByRule, RuleDefence
from bridge_flower.rules import Rule
from bridge_flower.rules.robust import Robust, Weighing, weigh
from bridge_flower.rules.stacks.stack import Layers, flattened, split_like

LAST, PAST = "robust.last", "robust.past"
"""Its last result, and the running mean of its results. They are empty at first."""
SPREAD, RECORD = "robust.spread", "robust.record"
"""The widest spread so far, and a row of `records` for each sender."""
LASTING, MEDIANS = "robust.lasting", "robust.medians"
"""The widest spread that has lasted, and the median distances of some rounds, the latest first."""
LACKING = "robust.lacking"
"""The classes that the trusted samples lack."""
PAST_DECAY, LACKING_ROUNDS = 0.9, 32
RECENT_ROUNDS, LATEST_ROUNDS, SUDDEN_FALL = 16, 4, 3.0
"""A recent round was unusually wide if its median is so many times each of the latest ones."""
_AT_ONCE = 2**16


@dataclass(frozen=True)
class RobustWithMemory(RuleDefence):
    takes_trusted = True

    def start(self, layout: Layout, senders: int) -> State:
        from bridge_flower.defences import records  # numba loads at first use

        none, record = np.zeros(0, np.float32), np.zeros((senders, records.ROWS))
        spreads = {SPREAD: np.zeros(1), LASTING: np.zeros(1), MEDIANS: np.zeros(RECENT_ROUNDS)}
        return {LAST: none, PAST: none, RECORD: record, LACKING: none, **spreads}

    def combine(self, memory: State, inbox: Inbox, setting: Setting) -> Combined:
        from bridge_flower.defences import records

        if (b := inbox.faults(self.rule.b, self.rule._least_neighbours)) is None:
            return Combined(None, {})
        pool = inbox._pool
        like, everyone = pool[0], download(memory[RECORD]).copy()
        record = everyone[inbox.positions].T.copy()
        has_begun = len(memory[LAST]) == sum(map(len, like))
        last = split_like(memory[LAST], like) if has_begun else pool.trimmed_mean(b)
        changes = {}
        if setting.trusted and has_begun:
            changes[LACKING] = lacking = _lacking(memory, last, setting)
            records.add_trust(record, setting.trusted.rises(last, inbox.neighbours, lacking > 0))

        standing = np.ones(len(pool))  # a node never doubts itself
        standing[: len(inbox)] = records.standing_of(record, b)
        weighed = weigh(pool, last, setting.layout, b, standing, float(memory[SPREAD][0]))
        past = model = flattened(pool.mean(weighed.weights))
        if has_begun:
            known = standing, weighed.factors, weighed.weights, weighed.from_mean
            from_past = pool.distances_to(split_like(memory[PAST], like))
            records.add_work(record[records.WORK :], *known, weighed.from_origin, 1.0)
            records.add_work(record[records.TREND_WORK :], *known, from_past, 1 - PAST_DECAY)
            past = PAST_DECAY * split_like(memory[PAST], [model])[0]
            for start in range(0, len(model), _AT_ONCE):  # or a third model would be allocated
                part = slice(start, start + _AT_ONCE)
                past[part] += (1 - PAST_DECAY) * model[part]
        everyone[inbox.positions] = record.T
        changes |= {LAST: model, PAST: past, RECORD: everyone} | _spreads(memory, weighed, setting)
        return Combined(split_like(model, like), changes)


def _spreads(memory: State, weighed: Weighing, setting: Setting) -> State:
    """Forget a width that has not lasted, or it would turn the filter off for good."""
    medians, lasting, spread = memory[MEDIANS].tolist(), memory[LASTING].item(), weighed.spread
    # A round with consensus steps counts by its widest exchange.
    medians = medians if setting.clock.exchange else [0.0, *medians[:-1]]
    medians[0] = max(medians[0], weighed.median)
    if max(medians) > SUDDEN_FALL * (latest := max(medians[:LATEST_ROUNDS])):
        spread = min(spread, max(lasting, latest))
    else:
        lasting = max(lasting, min(spread, medians[-1]))
    return {SPREAD: np.array([spread]), LASTING: np.array([lasting]), MEDIANS: np.array(medians)}


def _lacking(memory: State, model: Layers, setting: Setting) -> Vector:
    """The samples may change, and leaving out a class that they hold would distort the loss."""
    assert setting.trusted
    known, layout = download(memory[LACKING]), setting.layout
    if len(layout.parts) < 2 or len((biases := layout.layers[-1][-1]).shape) != 1:
        return known[:0]
    after = layout.size - biases.place.stop
    is_whole = len(known) == biases.outputs + after and not known.any()
    if is_whole and setting.clock.round % LACKING_ROUNDS:
        return known
    return setting.trusted.lacking(model, biases.outputs, after).astype(known.dtype)


def as_defence(given: Rule | Defence) -> Defence:
    """Return the defence that a rule stands for where there is somewhere to keep a memory."""
    if type(given) is Robust:
        return RobustWithMemory(given)
    return ByRule(given) if isinstance(given, Rule) else given
