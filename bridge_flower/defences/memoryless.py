"""The defences that remember nothing: any aggregation rule, and the plain mean."""

from collections.abc import Sequence
from dataclasses import dataclass

from bridge_flower.common import State
from bridge_flower.defences.base import Case, Combined, Defence, Setting
from bridge_flower.defences.inbox import Inbox
from bridge_flower.rules import Rule


@dataclass(frozen=True)
class RuleDefence(Defence):
    """A defence that stands for a rule, and has its b and its needs."""

    rule: Rule

    @property
    def takes_tensors(self) -> bool:
        return self.rule._takes_tensors

    @property
    def min_neighbours(self) -> int:
        return self.rule.min_neighbours

    @property
    def min_vectors(self) -> int:
        return self.rule.min_vectors


@dataclass(frozen=True)
class ByRule(RuleDefence):
    def combine(self, memory: State, inbox: Inbox, setting: Setting) -> Combined:
        rule = self._in(setting)
        if len(inbox.own):
            b = inbox.faults(rule.b, rule._least_neighbours)
            return Combined(None if b is None else rule._screen(inbox.own, inbox.neighbours, b), {})
        b = inbox.faults(rule.b, rule._least_vectors)
        return Combined(None if b is None else rule._aggregate(inbox.neighbours, b), {})

    def combine_all(self, cases: Sequence[Case]) -> list[Combined]:
        rule, (_, first, setting) = self.rule, cases[0]
        if self._in(setting) is not rule or not len(first.own):  # each has a rule of its own
            return super().combine_all(cases)
        found = [(inbox, inbox.faults(rule.b, rule._least_neighbours)) for _, inbox, _ in cases]
        enough = [(inbox.own, inbox.neighbours, b) for inbox, b in found if b is not None]
        models = iter(rule._screen_all(enough))
        return [Combined(None if b is None else next(models), {}) for _, b in found]

    def _in(self, setting: Setting) -> Rule:
        return self.rule._keyed(setting.key)._shaped(setting.layout.shapes)


@dataclass(frozen=True)
class Mean(Defence):
    """No defence at all: one Byzantine sender can steer it."""

    screens = False
    takes_tensors = True

    def combine(self, memory: State, inbox: Inbox, setting: Setting) -> Combined:
        return Combined(pool.mean() if len(pool := inbox._pool) else None, {})
