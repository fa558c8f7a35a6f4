"""What the runs so far show of each defence, and the standard by which it is judged.

A defence's worst case can only fall as more is run, so until its search is complete it is a bound.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from bridge_flower.lab.audit.trials import (
    ABSENT,
    ATTACKS,
    CLEAN,
    DIVERGED,
    UNCHANGED,
    Attack,
    Defence,
    Outcome,
    Trial,
)
from bridge_flower.runtime.results.backdoor.figures import Backdoor

TOLERATED_SHARE = 0.05
"""A defence holds if it loses at most this share of what training gains, beyond the noise."""
LEAST_TOLERANCE = 0.01
"""For an accuracy, a loss of this much is always tolerated."""
TIE = 0.2
"""Worst cases are equally good within this share of the tolerated loss, or within the noise."""
BACKDOOR_TOLERANCE = 0.1
"""How much more often a trigger may work than under the same defence with no attacker."""
SEEDS, DEVIATIONS = 3, 2
"""The noise is so many standard deviations of the score over so many seeds."""

Steps = Iterator[list[Trial]]
"""Lists of trials that can run at once. Each is made after the outcomes of those before are in."""


@dataclass
class Row:
    """What is known of one defence."""

    defence: Defence
    lost_rows: Mapping[str, int] = field(default_factory=dict)
    """By array, how many rows that few clients train never learn under it."""
    outcomes: dict[Trial, Outcome] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    """Why each attack that cannot be run against it cannot."""
    raced: bool = False
    """Whether it has met the strongest attack of each main family."""
    searched: set[str] = field(default_factory=set)
    """The attacks whose worst scale has been searched for."""
    complete: bool = False
    """Whether they all have."""

    @property
    def clean(self) -> Outcome | None:
        return self.outcomes.get(Trial(self.defence))

    @property
    def obstacle(self) -> str:
        """Why the defence cannot be used with this app, if it cannot."""
        return self.clean.obstacle if self.clean else ""

    @property
    def is_usable(self) -> bool:
        return not (self.obstacle or self.lost_rows)

    def worst(self, attack: str | None = None) -> Trial | None:
        """Return the trial with the lowest score: of one attack, or of all and the clean run."""
        trials = [trial for trial in self.outcomes if attack in (None, trial.attack)]
        return min(trials, key=lambda trial: self.outcomes[trial].score, default=None)

    @property
    def worst_case(self) -> float:
        return min((outcome.score for outcome in self.outcomes.values()), default=math.inf)

    def best_backdoor(self) -> Trial | None:
        """Return the trial whose backdoor is most above its baseline, and tested if any is."""
        found = {trial: each.backdoor for trial, each in self.outcomes.items() if each.backdoor}
        worst = Backdoor.worst_of(found.values())
        return next((trial for trial, backdoor in found.items() if backdoor is worst), None)

    @property
    def backdoor(self) -> Backdoor | None:
        trial = self.best_backdoor()
        return self.outcomes[trial].backdoor if trial else None

    def take(self, trial: Trial, outcome: Outcome) -> None:
        """Any other refusal came of what the attack did to the model, and so counts as a crash."""
        if outcome.refusal and (trial.poisoning or outcome.refusal.startswith("This attack")):
            self.refused[trial.attack] = outcome.refusal
        else:
            self.outcomes[trial] = outcome


class Standings:
    """It starts from a clean run in which the app did not fail."""

    def __init__(self, metric: str, rows: Sequence[Row], clean: Outcome) -> None:
        self.metric, self.clean, self.rows = metric, clean, rows
        """The first row is the app as it is."""
        self.perfect = _perfect_score(metric, clean.score)
        self.floor = 0.0 if self.perfect else DIVERGED
        self.outcomes: dict[Trial, Outcome] = {}
        self.skipped: dict[str, str] = {}
        """Why each kind of data poisoning that cannot be run on this app cannot."""
        self.alone: float | None = None
        """The mean score of the honest clients alone."""
        self.noise: float | None = None
        self.take(CLEAN, clean)

    def take(self, trial: Trial, outcome: Outcome) -> None:
        self.outcomes[trial] = outcome
        if trial.repeat or trial.attack == ABSENT:
            scores = max(alone := self.repeats(ABSENT), self.repeats("none"), key=len)
            self.alone = statistics.fmean(alone) if alone else None
            self.noise = DEVIATIONS * statistics.stdev(scores) if scores[1:] else None
        elif not trial.attackers:
            for row in self.rows:
                if row.defence == trial.defence:
                    row.take(trial, outcome)

    @property
    def unchanged(self) -> Row:
        return self.rows[0]

    @property
    def attacks(self) -> list[Attack]:
        return [attack for attack in ATTACKS.values() if attack.poisoning not in self.skipped]

    @property
    def trainings(self) -> int:
        """At most how many there were, with one for the rounds that were recorded."""
        return 1 + sum(t.trainings for t, outcome in self.outcomes.items() if not outcome.refusal)

    def repeats(self, attack: str) -> list[float]:
        """Return the app's scores at the seeds that have ended well."""
        found = (self.outcomes.get(Trial(UNCHANGED, attack, repeat=n)) for n in range(SEEDS))
        sound = [outcome for outcome in found if outcome and outcome.is_sound]
        return [each.score for each in sound if attack != ABSENT or not self._was_held_up(each)]

    @property
    def baseline(self) -> float:
        """No defence can learn from the attackers' data, nor be blamed if it did harm."""
        return self.clean.score if self.alone is None else min(self.alone, self.clean.score)

    @property
    def gain(self) -> float:
        return self.baseline - self.clean.untrained

    @property
    def tolerance(self) -> float:
        return self._tolerated + (self.noise or 0)

    @property
    def shows_losses(self) -> bool:
        """Whether a defence would fail if all the training were undone."""
        return self.gain > self.tolerance

    @property
    def tie(self) -> float:
        return max(TIE * self._tolerated, self.noise or 0)

    def keeps_score(self, row: Row) -> bool:
        return row.worst_case >= self.baseline - self.tolerance

    def blocks_backdoor(self, row: Row) -> bool:
        """Nothing speaks against one whose backdoor was not tested, and the verdict says so."""
        return not row.backdoor or (row.backdoor.excess or 0) <= BACKDOOR_TOLERANCE

    def withstands(self, row: Row) -> bool:
        return self.keeps_score(row) and self.blocks_backdoor(row)

    def is_ruined(self, row: Row) -> bool:
        """Say whether an attack undoes most of the training."""
        return not self.keeps_score(row) and row.worst_case <= self.baseline - abs(self.gain) / 2

    def beaten_by(self, row: Row) -> list[Trial]:
        """Return the trial with the lowest score and the best backdoor, where they are too bad."""
        lowest = None if self.keeps_score(row) else row.worst()
        planted = None if self.blocks_backdoor(row) else row.best_backdoor()
        return [trial for trial in dict.fromkeys([lowest, planted]) if trial]

    def may_hold(self, row: Row) -> bool:
        """Say whether nothing so far speaks against a row."""
        return self.withstands(row) and not row.lost_rows

    def bound(self, row: Row) -> float:
        """Return the best that a row's worst case can be. Above the baseline is only luck."""
        return min(row.worst_case, self.baseline)

    def best(self, rows: Iterable[Row]) -> Row | None:
        """Return the row to recommend. No change is preferred to any that is no better."""
        given = {row.defence for row in rows}
        usable = [row for row in self.rows if row.defence in given and row.is_usable]
        holding = [row for row in usable if self.may_hold(row)]
        if holding and holding[0] is self.unchanged:
            return self.unchanged
        pool = holding or usable
        top = max(map(self.bound, pool), default=0)
        return next((row for row in pool if self.bound(row) >= top - self.tie), None)

    def is_bound(self, row: Row, attack: str | None = None) -> bool:
        """Say whether the lowest score, of one attack or of all, is only an upper bound."""
        if (trial := row.worst(attack)) is None or row.outcomes[trial].score <= self.floor:
            return False
        if attack is None:
            return not row.complete or any(self.is_bound(row, name) for name in row.searched)
        has_scale = trial.scale is not None
        return has_scale and (attack not in row.searched or self.still_falls(row, trial))

    def still_falls(self, row: Row, trial: Trial) -> bool:
        """Say whether a trial has the largest scale so far, and did more harm than far less did."""
        if trial.scale is None:
            return False
        scores = {
            t.scale or 0: o.score for t, o in row.outcomes.items() if t.attack == trial.attack
        }
        smaller = [score for scale, score in scores.items() if 3 * scale <= trial.scale]
        lost = min(smaller, default=math.inf) - scores[trial.scale]
        return trial.scale == max(scores) and lost > self.tie

    def _was_held_up(self, alone: Outcome) -> bool:
        """Say whether the strategy waited for the absent. Any defence would reach such a baseline.

        Their data is under half of all, so it does not explain a loss of half of what is gained.
        """
        gain = self.clean.score - self.clean.untrained
        return alone.stalls > self.clean.stalls or self.clean.score - alone.score > gain / 2 > 0

    @property
    def _tolerated(self) -> float:
        return max(TOLERATED_SHARE * abs(self.gain), LEAST_TOLERANCE * (self.perfect or 0))


def _perfect_score(metric: str, clean: float) -> int | None:
    """Return 1 for an accuracy, 100 for one in percent, and nothing for any other metric."""
    if "acc" not in metric.lower() or metric.startswith("-") or not 0 <= clean <= 100:
        return None
    return 1 if clean <= 1 else 100
