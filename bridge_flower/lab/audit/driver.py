"""Runs the trials that the search asks for, as the cells of a sweep, for as long as it may."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from bridge_flower.common import ConfigError
from bridge_flower.lab.audit.search import OPENING, Request, Search
from bridge_flower.lab.audit.standings import Row
from bridge_flower.lab.audit.subject import Subject
from bridge_flower.lab.audit.trials import ATTACKS, CLEAN, DIVERGED, UNCHANGED, Outcome, Trial
from bridge_flower.lab.sweep import cluster
from bridge_flower.lab.sweep.cells import Cell, make_cell
from bridge_flower.lab.sweep.driver import Sweep
from bridge_flower.lab.sweep.folder import FINISHED, LISTING, SweepFolder
from bridge_flower.lab.sweep.users_files import app_digest
from bridge_flower.lab.sweep.worker import APP_RAISED, REFUSED, TRACEBACK
from bridge_flower.runtime.results.backdoor.figures import BASELINE, SUCCESS, Backdoor
from bridge_flower.tasks.app.scores import WORST

Watch = Callable[[Trial, Outcome], None]


class RunFailedError(Exception):
    """A run failed through no fault of the app or the attack, so it shows nothing."""


class Audit:
    """The caller has claimed the folder."""

    def __init__(
        self,
        subject: Subject,
        folder: SweepFolder,
        thorough: bool = False,
        threshold: float | None = None,
    ) -> None:
        self.subject, self.folder = subject, folder
        attackers = len(subject.plan.adversary.faulty)
        self.request = Request(subject.plan.config.nodes, attackers, thorough, threshold)
        self._sweep = Sweep(f"Audit of {subject.task.project.name}", [], folder)
        self._digest_of = cache(app_digest)
        self._cells: dict[Trial, Cell] = {}
        self._outcomes: dict[Trial, Outcome] = {}
        self._started: dict[str, Trial] = {}
        """By run, the trials that this process has begun."""
        self._seconds: list[float] = []
        self._search: Search | None = None
        self._earlier = [trial for trial in self._listed() if self.outcome(trial)]

    def cell(self, trial: Trial) -> Cell:
        """A trial is looked for in the folder when it is first asked for."""
        if trial not in self._cells:
            cell, _ = make_cell(self.subject.keys_of(trial), self._digest_of)
            self._cells[trial] = cell
            if cell.refusal:
                self._outcomes[trial] = Outcome(refusal=cell.refusal)
            elif (outcome := self._stored(cell)) and not outcome.error:  # an error may be passing
                self._outcomes[trial] = outcome
                self._sweep.add(cell)
        return self._cells[trial]

    def outcome(self, trial: Trial) -> Outcome | None:
        self.cell(trial)
        return self._outcomes.get(trial)

    def search(self) -> Search | None:
        """Return what is known, which is nothing until the app has run once as it is."""
        if (clean := self.outcome(CLEAN)) is None:
            return None
        if clean.obstacle:
            raise ConfigError(
                f"The app fails even with no attack. {clean.obstacle} {self._details(CLEAN)}"
            )
        if self._search and not any(map(self.outcome, self._search.missing)):
            return self._search
        subject = self.subject
        rows = [Row(each, subject.lost_rows(each)) for each in [UNCHANGED, *subject.defences]]
        known = self.outcome, subject.lead, self._earlier
        self._search = Search(self.request, subject.plan.metric, rows, *known)
        return self._search

    def wanted(self) -> list[Trial]:
        if search := self.search():
            return search.missing
        return [trial for trial in OPENING if not self.outcome(trial)]

    def run(
        self,
        address: str | None,
        jobs: int | None,
        deadline: float,
        seconds: float,
        watch: Watch,
        publish: Callable[[], object],
    ) -> None:
        """Start no run that would end after `deadline`. One is expected to take `seconds`."""

        def next_cell() -> Cell | None:
            usual = statistics.median(self._seconds or [seconds])
            for trial in self.wanted():
                cell = self.cell(trial)
                in_time = trial == CLEAN or time.monotonic() + trial.trainings * usual <= deadline
                if in_time and cell.run not in self._started:
                    self._started[cell.run] = trial
                    self._sweep.add(cell)
                    return cell
            return None

        cells = (next_cell() for _ in itertools.count())
        with self._sweep.pool([self.cell(CLEAN)], address, jobs) as pool:
            for cell, files in cluster.results(cells, pool):
                self._sweep.record(cell, files)
                trial, summary = self._started[cell.run], self._sweep.summaries[cell.run]
                if (outcome := self._stored(cell)) is None:
                    raise RunFailedError(f"{summary['message']} {self._details(trial)}".strip())
                self._outcomes[trial] = outcome
                self._seconds += [summary["seconds"]] if "seconds" in summary else []
                watch(trial, outcome)
                publish()

    def list_runs(self) -> None:
        """The folder's lists may be those of another audit."""
        self._sweep.write()

    def _listed(self) -> Iterator[Trial]:
        """Yield the trials that an earlier audit in the folder may have run."""
        defences = {(each.algorithm, each.b): each for each in [UNCHANGED, *self.subject.defences]}
        for cell in self.folder.listing()[1] if (self.folder.path / LISTING).exists() else ():
            defence = defences.get((cell.keys.get("algorithm", ""), cell.keys.get("b", 0)))
            if defence and (attack := cell.keys.get("attack")) in ("none", *ATTACKS):
                yield Trial(defence, attack, cell.keys.get("attack-scale"))

    def _stored(self, cell: Cell) -> Outcome | None:
        if _is_outdated(summary := self.folder.summary(cell)):
            return None
        if summary["status"] in FINISHED:
            score, first = summary["accuracy"], self.folder.of(cell).rows()[0].accuracy
            # A run gives WORST in place of NaN, but a healthy model's metric may be lower still.
            unbounded, backdoor = "acc" not in summary["metric"].lower(), Backdoor.worst_in(summary)
            if unbounded and (summary["status"] == "diverged" or WORST in score.values()):
                return Outcome(DIVERGED, DIVERGED, first, backdoor)
            tallies = summary["missing"], summary["unscreened"]
            return Outcome(score["mean"], score["min"], first, backdoor, *tallies)
        if summary.get("cause") == REFUSED:
            return Outcome(refusal=summary["message"])
        return Outcome(error=summary["message"]) if summary.get("cause") == APP_RAISED else None

    def _details(self, trial: Trial) -> str:
        path = self.folder.of(self.cell(trial)).path / TRACEBACK
        return f"See {path}." * path.exists()


def _is_outdated(summary: Mapping[str, Any]) -> bool:
    """An earlier release measured no baseline, and reached no app that lacked `poisoned`."""
    lacked_call = summary.get("message", "").startswith("This attack needs the app's")
    return lacked_call or (SUCCESS in summary and BASELINE not in summary)
