"""Which runs an audit needs, in which order, and which defence they favour.

All of it follows from the outcomes so far, so an audit resumes from its cells alone. A defence's
worst case can only fall as more is run, so a few runs can show that it fails, but only the whole
search can show that it holds. Every defence meets each attack's first scales. The scales are then
searched for the app as it is, for the first defence that still holds, and for the best.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from bridge_flower.lab.audit.trials import (
    ATTACKS,
    BACKDOOR,
    DIVERGED,
    LABEL_FLIP,
    UNCHANGED,
    Attack,
    Defence,
    Outcome,
    Trial,
)
from bridge_flower.runtime.results.backdoor.figures import Backdoor
from bridge_flower.runtime.results.backdoor.measuring import DIVERGED as RUN_DIVERGED
from bridge_flower.runtime.search.ladder import scale_steps

TOLERATED_SHARE = 0.05
"""A defence holds if it loses at most this share of what training gains."""
LEAST_TOLERANCE = 0.01
"""For an accuracy, a loss of this much is always tolerated."""
TIE = 0.2
"""Worst cases that differ by less than this share of the tolerance are equally good."""
BACKDOOR_TOLERANCE = 0.1
"""How much more often a trigger may work than under the same defence with no attacker."""
TYPICAL_SEARCH = 8
"""Runs for one attack."""
_FURTHER = 4
"""The factor by which a scale grows past the end of its search."""

CLEAN = Trial(UNCHANGED)
_FLIPPED, _PLANTED = Trial(UNCHANGED, LABEL_FLIP, 1), Trial(UNCHANGED, BACKDOOR, 1)

Lookup = Callable[[Trial], Outcome | None]


@dataclass
class Row:
    """What is known of one defence."""

    defence: Defence
    lost_rows: Mapping[str, int]
    """By array, how many rows that few clients train never learn under it."""
    outcomes: dict[Trial, Outcome] = field(default_factory=dict)
    missing: list[Trial] = field(default_factory=list)
    """The trials that it needs next."""
    searched: set[str] = field(default_factory=set)
    """The attacks whose worst scale has been searched for."""
    complete: bool = False
    """Whether they all have. Until then, its worst case is only an upper bound."""

    @property
    def clean(self) -> Outcome | None:
        return self.outcomes.get(Trial(self.defence))

    @property
    def obstacle(self) -> str:
        """Why the defence cannot be used with this app, if it cannot."""
        return self.clean.obstacle if self.clean else ""

    def worst(self, attack: str | None = None) -> Trial | None:
        """Return the trial with the lowest score: of one attack, or of all and the clean run."""
        trials = [trial for trial in self.outcomes if attack in (None, trial.attack)]
        return min(trials, key=lambda trial: self.outcomes[trial].score, default=None)

    @property
    def worst_case(self) -> float:
        return min((outcome.score for outcome in self.outcomes.values()), default=float("inf"))

    def best_backdoor(self) -> Trial | None:
        """Return the trial whose backdoor is most above its baseline, and tested if any is."""
        found = {trial: each.backdoor for trial, each in self.outcomes.items() if each.backdoor}
        worst = Backdoor.worst_of(found.values())
        return next((trial for trial, backdoor in found.items() if backdoor is worst), None)

    @property
    def backdoor(self) -> Backdoor | None:
        trial = self.best_backdoor()
        return self.outcomes[trial].backdoor if trial else None


class Search:
    """The state of an audit, given a clean run in which the app did not fail."""

    def __init__(
        self,
        metric: str,
        defences: Sequence[Defence],
        clean: Outcome,
        lookup: Lookup,
        lost_rows: Callable[[Defence], Mapping[str, int]] = lambda defence: {},
    ) -> None:
        self.clean, self._lookup = clean, lookup
        self.perfect = _perfect_score(metric, clean.score)
        gain = abs(clean.score - clean.untrained)
        self.tolerance = max(TOLERATED_SHARE * gain, LEAST_TOLERANCE * (self.perfect or 0))
        self._floor = 0.0 if self.perfect else DIVERGED
        self.skipped: dict[str, str] = {}
        """Why each attack that cannot be run on this app cannot."""
        self._probes = self._probe()
        self.attacks = [attack for attack in ATTACKS if attack.poisoning not in self.skipped]
        self.rows = [Row(defence, lost_rows(defence)) for defence in [UNCHANGED, *defences]]
        self._follow_outcomes()

    @property
    def unchanged(self) -> Row:
        return self.rows[0]

    def keeps_score(self, row: Row) -> bool:
        return row.worst_case >= self.clean.score - self.tolerance

    def blocks_backdoor(self, row: Row) -> bool:
        """Nothing speaks against one whose backdoor was not tested, and the verdict says so."""
        return not row.backdoor or (row.backdoor.excess or 0) <= BACKDOOR_TOLERANCE

    def withstands(self, row: Row) -> bool:
        return self.keeps_score(row) and self.blocks_backdoor(row)

    def may_hold(self, row: Row) -> bool:
        """Say whether nothing so far speaks against a row. It holds once it is also complete."""
        return self.withstands(row) and not row.lost_rows

    def is_bound(self, row: Row, attack: str | None = None) -> bool:
        """Say whether the lowest score, of one attack or of all, is only an upper bound."""
        if (trial := row.worst(attack)) is None or row.outcomes[trial].score <= self._floor:
            return False
        if attack is None:
            return not row.complete or any(self.is_bound(row, name) for name in row.searched)
        return attack not in row.searched or self._still_falls(row, trial)

    def best(self, rows: Sequence[Row]) -> Row | None:
        """Return the row to recommend. No change is preferred to any that is no better."""
        usable = [row for row in rows if not row.obstacle and not row.lost_rows]
        holding = [row for row in usable if self.may_hold(row)]
        if holding and holding[0] is self.unchanged:
            return self.unchanged
        pool = holding or usable
        top = max((row.worst_case for row in pool), default=0)
        return next((row for row in pool if row.worst_case >= top - TIE * self.tolerance), None)

    def wanted(self) -> list[Trial]:
        """Return the trials that can be run now, with the most useful first."""
        holding = next((row for row in self.rows if self.may_hold(row)), None)
        others = sorted(self.rows, key=lambda row: -row.worst_case)
        rows = filter(None, [holding, self.best(self.rows), self.unchanged, *others])
        return list(dict.fromkeys([*self._probes, *(t for row in rows for t in row.missing)]))

    def _probe(self) -> list[Trial]:
        """Find out whether the app's data can be poisoned. Return the trial that this needs."""
        if (flipped := self._lookup(_FLIPPED)) is None:
            return [_FLIPPED]
        if flipped.refusal:
            self.skipped |= dict.fromkeys([LABEL_FLIP, BACKDOOR], flipped.refusal)
            return []
        if (planted := self._lookup(_PLANTED)) is None:
            return [_PLANTED]
        reason = planted.backdoor.untested if planted.backdoor else planted.refusal
        if reason and reason != RUN_DIVERGED:  # which is harm, and is counted as such
            self.skipped[BACKDOOR] = reason
        return []

    def _follow_outcomes(self) -> None:
        """Take each row as far as it is needed, in an order that no timing can change."""
        steps = {row.defence: self._steps(row) for row in self.rows}

        def advance(row: Row) -> bool:
            return not (row.missing or row.obstacle) and self._take(row, steps[row.defence])

        for row in self.rows:
            self._take(row, iter([[Trial(row.defence)]]))
            advance(row)
        while advance(self.unchanged):
            pass
        for row in self.rows:
            while self.may_hold(row) and advance(row):
                pass
            if self.may_hold(row):
                break
        while not any(row.missing for row in self.rows):
            if not ((best := self.best(self.rows)) and advance(best)):
                break

    def _take(self, row: Row, steps: Iterator[list[Trial]]) -> bool:
        """Look up the outcomes of a row's next step. Return whether it had one left."""
        if row.complete:
            return False
        if (step := next(steps, None)) is None:
            row.complete = True
            return True
        row.outcomes |= {trial: found for trial in step if (found := self._lookup(trial))}
        row.missing = [trial for trial in step if trial not in row.outcomes]
        return True

    def _steps(self, row: Row) -> Iterator[list[Trial]]:
        """Yield lists of trials, each of which may depend on the outcomes of those before."""
        by_attack = [
            [Trial(row.defence, attack.name, scale) for scale in attack.scales]
            or [Trial(row.defence, attack.name)]
            for attack in self.attacks
        ]
        row.searched = {attack.name for attack in self.attacks if not attack.scales}
        # Each attack is tried once before any is tried again, so that a weakness shows early.
        yield self._probes or [t for trials in zip_longest(*by_attack) for t in trials if t]
        searches = [self._searched(row, attack) for attack in self.attacks]
        for steps in zip_longest(*searches, fillvalue=[]):
            yield [trial for step in steps for trial in step]

    def _searched(self, row: Row, attack: Attack) -> Iterator[list[Trial]]:
        """Search for the scale of the lowest score, and for a backdoor that of most success too."""

        def trial(scale: float) -> Trial:
            return Trial(row.defence, attack.name, scale)

        def success(scale: float) -> float:
            return row.outcomes[trial(scale)].success or 0

        def harm(scale: float) -> float:
            return -row.outcomes[trial(scale)].score

        for step in scale_steps(attack.name, success, 1) if attack.has_goal else ():
            yield list(map(trial, step))
        for step in scale_steps(attack.name, harm, -self._floor):
            yield list(map(trial, step))
        # Follow a score that still falls, until all training is undone.
        ruined = min(self.clean.untrained, self.clean.score - self.tolerance)
        while (worst := row.worst(attack.name)) and self._still_falls(row, worst):
            if row.outcomes[worst].score < ruined:
                break
            yield [trial(_FURTHER * (worst.scale or 0))]
        row.searched.add(attack.name)

    def _still_falls(self, row: Row, trial: Trial) -> bool:
        """Say whether a trial has the largest scale so far, and did more harm than far less did."""
        if trial.scale is None:
            return False
        scores = {
            t.scale or 0: o.score for t, o in row.outcomes.items() if t.attack == trial.attack
        }
        smaller = [score for scale, score in scores.items() if 3 * scale <= trial.scale]
        lost = min(smaller, default=math.inf) - scores[trial.scale]
        return trial.scale == max(scores) and lost > TIE * self.tolerance


def typical_runs(defences: int, is_reached: bool) -> int:
    """Return about how many runs an audit needs: one defence and the app are searched in full."""
    attacks = [a for a in ATTACKS if is_reached or not a.poisoning]
    first = 1 + sum(len(attack.scales) or 1 for attack in attacks)
    whole = 1 + sum(TYPICAL_SEARCH if attack.scales else 1 for attack in attacks)
    return (defences - 1) * first + 2 * whole


def _perfect_score(metric: str, clean: float) -> int | None:
    """Return 1 for an accuracy, 100 for one in percent, and nothing for any other metric."""
    if "acc" not in metric.lower() or metric.startswith("-") or not 0 <= clean <= 100:
        return None
    return 1 if clean <= 1 else 100
