"""The default search, which spends a few trainings where they can change the verdict.

The first defence runs a heat: the strongest attack of each main family, as the replay finds it,
and two backdoors. Any other runs only for as long as it could still beat the leader. What is left
goes into breaking the leader.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from bridge_flower.lab.audit.replay import Lead
from bridge_flower.lab.audit.standings import Row, Standings, Steps
from bridge_flower.lab.audit.trials import BACKDOORS, FAMILIES, Attack, Defence, Trial
from bridge_flower.runtime.search.ladder import usual_scales

MOST_TRAININGS = 30
MAIN_FAMILIES, MAIN_BACKDOORS = 5, 2
_AT_ONCE = 2
"""It is the same for any number of workers, so that they change no result."""
_TAKING = 0.03
"""A backdoor that is this far above its baseline has begun to take."""

Leads = Callable[[Defence, str], Lead]


class Race:
    def __init__(self, standings: Standings, leads: Leads, most: int) -> None:
        self._standings, self._leads, self._most = standings, leads, most

    def steps(self) -> Steps:
        while step := self._next_step():
            yield step

    def affordable(self, trials: Iterable[Trial], kept: int = 0) -> list[Trial]:
        """Return those of some trials that are new, up to the first that costs too much."""
        left, chosen = self._most - kept - self._standings.trainings, []
        for trial in self._new(dict.fromkeys(trials)):
            if (left := left - trial.trainings) < 0:
                break
            chosen.append(trial)
        return chosen

    def _next_step(self) -> list[Trial]:
        standings, unchanged = self._standings, self._standings.unchanged
        # A refusal may be of the defence itself, which only its clean run can tell.
        refused = [t.defence for t, outcome in standings.outcomes.items() if outcome.refusal]
        if step := self.affordable(map(Trial, refused)):
            return step
        rows = [row for row in standings.rows if row.is_usable]
        for row in rows:
            row.raced |= bool(row.clean) and not any(self._heat(row))
        defences = [row for row in rows if row is not unchanged]
        if standings.may_hold(unchanged):
            if not unchanged.raced:  # it may fail soon, and then needs no more
                return self.affordable(islice(self._heat(unchanged), _AT_ONCE))
        elif defences and not any(row.raced for row in defences):
            return self.affordable(self._heat(defences[0]))
        if not (leader := standings.best(row for row in rows if row.raced)):
            return []
        ahead = [row for row in rows if not row.raced and standings.best([leader, row]) is row]
        if fresh := [row for row in ahead if not row.outcomes]:
            step = self.affordable(t for row in fresh for t in islice(self._heat(row, leader), 1))
        elif challenger := standings.best(ahead):
            step = self.affordable(islice(self._heat(challenger, leader), _AT_ONCE))
        # Keep enough to try the leader with another share of attackers, and with trusted samples.
        kept = 1 + 2 * max(1, sum(trial.trainings for trial in standings.beaten_by(leader)))
        return step or self.affordable(islice(self._further(leader), _AT_ONCE), kept)

    def _heat(self, row: Row, leader: Row | None = None) -> Iterator[Trial]:
        """Yield what a row has yet to run. A backdoor comes first if it alone beat the leader."""
        standings = self._standings
        main = self._strongest(row, FAMILIES[:MAIN_FAMILIES])
        needed = BACKDOORS[: MAIN_BACKDOORS * standings.blocks_backdoor(row)]
        backdoors = self._strongest(row, [[each] for each in needed])
        if leader and standings.keeps_score(leader) and not standings.blocks_backdoor(leader):
            planted = leader.best_backdoor()
            assert planted
            main = chain([Trial(row.defence, planted.attack, planted.scale)], main)
        return self._new(chain(main, [Trial(row.defence)], backdoors))

    def _further(self, row: Row) -> Iterator[Trial]:
        """Yield in turn another scale of what did the most harm, and an attack that is untried."""
        tried = {trial.attack for trial in row.outcomes}
        others = [*FAMILIES[MAIN_FAMILIES:], *([each] for each in self._standings.attacks)]
        untried = self._strongest(row, (f for f in others if tried.isdisjoint(a.name for a in f)))
        by_harm = sorted(row.outcomes, key=lambda trial: row.outcomes[trial].score)
        if (planted := row.best_backdoor()) and self._is_close(row):
            by_harm.insert(0, planted)
        nearby = self._new(near for trial in by_harm for near in self._beside(trial))
        for trial in self._new(untried):
            yield from [*islice(nearby, 1), trial]
        yield from nearby

    def _beside(self, trial: Trial) -> list[Trial]:
        """Return the trials at the next larger and the next smaller scale that may get through."""
        if (own := trial.scale) is None:
            return []
        scales: Sequence[float] = usual_scales(trial.attack)
        if not trial.poisoning:
            scales = self._leads(trial.defence, trial.attack).accepted
        larger, smaller = [s for s in scales if s > own], [s for s in scales if s < own]
        return [replace(trial, scale=scale) for scale in [*larger[:1], *smaller[-1:]]]

    def _is_close(self, row: Row) -> bool:
        """Say whether a backdoor has begun to take, so that another scale may get it through."""
        standings, excess = self._standings, row.backdoor and row.backdoor.excess
        return standings.may_hold(row) and (excess or 0) > _TAKING

    def _strongest(self, row: Row, families: Iterable[list[Attack]]) -> Iterator[Trial]:
        """Data poisoning cannot be replayed, and at scale 1 looks most like honest training."""
        for family in families:
            if not family[0].poisoning:
                leads = {attack.name: self._leads(row.defence, attack.name) for attack in family}
                name = max(leads, key=lambda name: leads[name].distance)
                yield Trial(row.defence, name, leads[name].scale)
            elif family[0].poisoning not in self._standings.skipped:
                yield Trial(row.defence, family[0].name, 1)

    def _new(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        return (trial for trial in trials if trial not in self._standings.outcomes)
