"""Which runs an audit needs, and in which order.

All of it follows from the outcomes so far, so an audit resumes from its cells alone, and the order
in which they end changes nothing.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from bridge_flower.lab.audit.race import MOST_TRAININGS, Leads, Race
from bridge_flower.lab.audit.standings import SEEDS, Row, Standings, Steps
from bridge_flower.lab.audit.thorough import search_all, search_row
from bridge_flower.lab.audit.trials import (
    ABSENT,
    BACKDOOR,
    CLEAN,
    LABEL_FLIP,
    UNCHANGED,
    Outcome,
    Trial,
)
from bridge_flower.runtime.results.backdoor.measuring import DIVERGED

TRUSTED_SAMPLES = 200
_SHARE_STEP = 0.1
_NOISE, _OVERWHELMING = Trial(UNCHANGED, "gaussian", 100), Trial(UNCHANGED, "ascent", 64)
"""The first ruins a mean, and the second a rule that clips or that meets over b attackers."""
_INFLATED = Trial(UNCHANGED, "inflate+ipm-step", 10)
"""It takes over a mean that is weighted by what the clients claim, however it clips."""
_PLANTED, _BOOSTED = Trial(UNCHANGED, BACKDOOR, 3.16), Trial(UNCHANGED, BACKDOOR, 10)
_ALONE = [Trial(UNCHANGED, ABSENT, repeat=n) for n in range(SEEDS)]
OPENING = [CLEAN, _NOISE, _ALONE[0], _PLANTED, *_ALONE[1:]]
"""Those that every audit needs."""

Lookup = Callable[[Trial], Outcome | None]
_Allowed = Callable[[list[Trial]], list[Trial]]


@dataclass(frozen=True)
class Request:
    nodes: int
    attackers: int
    thorough: bool = False
    threshold: float | None = None
    """The app as it is passes only if its whole search stays above this."""


@dataclass
class OtherShare:
    """The advice under the attacks that harmed it most, with another number of attackers."""

    attackers: int
    standings: Standings
    row: Row


class Search(Standings):
    def __init__(
        self,
        request: Request,
        metric: str,
        rows: Sequence[Row],
        lookup: Lookup,
        leads: Leads,
        stored: Iterable[Trial] = (),
    ) -> None:
        """The clean run has ended well. `stored` has the trials that earlier audits left."""
        clean = lookup(CLEAN)
        assert clean
        super().__init__(metric, rows, clean)
        self.request, self._lookup = request, lookup
        self._leads, self._stored = leads, stored
        self.is_decided = False
        """Whether the defences have all the runs that they will get."""
        self.other_share: OtherShare | None = None
        self.trusting: Row | None = None
        """Robust with trusted samples, if it was tried."""
        self.missing: list[Trial] = []
        """The trials that it needs next."""
        for step in self._steps():
            self._take_all(step)
            if missing := [trial for trial in step if trial not in self.outcomes]:
                self.missing = list(dict.fromkeys(missing))
                break

    def is_tested(self, row: Row) -> bool:
        """Say whether a row has met enough attacks to be said to hold."""
        return row.complete or (row.raced and not self.request.thorough)

    @property
    def robust(self) -> Row | None:
        """The defence that can take trusted samples."""
        return next((row for row in self.rows if row.defence.algorithm == "robust"), None)

    @property
    def was_attacked(self) -> bool:
        """Whether the strategy ever asked an attacker to train."""
        alone = self.outcomes.get(_ALONE[0])
        return not alone or alone.missing != 0

    @property
    def advice(self) -> Row | None:
        """The best of the rows that are tested, or as far as any are. It may be the app itself."""
        if self.may_hold(self.unchanged) and self.is_tested(self.unchanged):
            return self.unchanged
        defences = [row for row in self.rows[1:] if row.is_usable]
        tested = [row for row in defences if self.is_tested(row)]
        best = self.best(tested or [row for row in defences if row.raced] or defences[:1])
        if best and self.is_tested(self.unchanged) and not self.may_hold(best):
            return self.best([self.unchanged, best])
        return best

    def _steps(self) -> Steps:
        yield from self._opening()
        before = self.trainings
        if (threshold := self.request.threshold) is not None:
            search = search_row(self, self.unchanged)
            while self.unchanged.worst_case >= threshold and not self.unchanged.complete:
                yield next(search, [])
        race = Race(self, self._leads, MOST_TRAININGS + self.trainings - before)
        yield from race.steps()
        if self.request.thorough:
            yield from search_all(self)
        self.is_decided = True
        allowed: _Allowed = list if self.request.thorough else race.affordable
        yield from self._try_trusted(allowed)
        yield from self._try_other_share(allowed)
        # Last, or a resumed audit would take its own runs for free ones, and make more.
        self._take_all(self._stored)

    def _take_all(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            if outcome := self._lookup(trial):
                self.take(trial, outcome)

    def _opening(self) -> Steps:
        """Measure the baseline and its noise, and see whether the app as it is needs any help."""
        yield OPENING
        planted, unchanged, more = self.outcomes[_PLANTED], self.unchanged, []
        reason = planted.backdoor.untested if planted.backdoor else planted.refusal
        if reason and reason != DIVERGED:  # which is harm, and is counted as such
            self.skipped[BACKDOOR] = reason
            more.append(Trial(UNCHANGED, LABEL_FLIP, 1))
        elif self.blocks_backdoor(unchanged):
            more.append(replace(_BOOSTED, scale=1) if reason else _BOOSTED)
        if self.noise is None:  # the strategy needs every client's reply
            more += [replace(CLEAN, repeat=n) for n in range(1, SEEDS)]
        yield more + [_OVERWHELMING, _INFLATED] * (not self.is_ruined(unchanged))
        if LABEL_FLIP in unchanged.refused:
            self.skipped[LABEL_FLIP] = unchanged.refused[LABEL_FLIP]

    def _try_other_share(self, allowed: _Allowed) -> Steps:
        """Try more attackers on advice that holds, and fewer on any other."""
        if not (row := self.advice) or not self.is_tested(row):
            return
        holds, request = self.withstands(row), self.request
        step = math.ceil(_SHARE_STEP * request.nodes)
        attackers = request.attackers + (step if holds else -step)
        attacks = self.beaten_by(row)
        if holds:
            attacked = [trial for trial in row.outcomes if trial.attack != "none"]
            worst = min(attacked, key=lambda trial: (trial.trainings, row.outcomes[trial].score))
            attacks = [*dict.fromkeys([worst, replace(_OVERWHELMING, defence=row.defence)])]
        trials = [replace(trial, attackers=attackers) for trial in [_ALONE[0], *attacks]]
        if not 0 < 2 * attackers < request.nodes or allowed(trials) != trials:
            return
        yield trials
        other = Standings(self.metric, [Row(UNCHANGED), Row(row.defence)], self.clean)
        for trial in trials:
            other.take(replace(trial, attackers=0), self.outcomes[trial])
        other.rows[1].outcomes.pop(CLEAN, None)
        self.other_share = OtherShare(attackers, other, other.rows[1])

    def _try_trusted(self, allowed: _Allowed) -> Steps:
        """Where the advice holds, they have next to nothing to gain."""
        robust = self.robust
        if not (robust and robust.raced and self.advice) or self.withstands(self.advice):
            return
        defence = replace(robust.defence, trusted=TRUSTED_SAMPLES)
        trials = [replace(trial, defence=defence) for trial in self.beaten_by(robust)]
        if trials and allowed(trials) == trials:
            yield trials
            self.trusting = Row(defence, outcomes={t: self.outcomes[t] for t in trials})
