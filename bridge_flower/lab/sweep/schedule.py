"""The order in which a sweep's runs start, where a search of the scale decides its next ones."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from bridge_flower.lab.sweep.cells import Cell, make_cell, name_of
from bridge_flower.lab.sweep.folder import FINISHED, SweepFolder
from bridge_flower.lab.sweep.worker import Files, failure
from bridge_flower.runtime.config.attackers import ATTACK_KEYS
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.results.folder import SUMMARY, summary_bytes
from bridge_flower.runtime.search.trials import Scale, ScaleSearch


class Schedule:
    """Each run of a search is stored as a cell of its own, so none is ever made twice."""

    def __init__(
        self, cells: Iterable[Cell], folder: SweepFolder, record: Callable[[Cell, Files], None]
    ) -> None:
        self._queue, self._folder, self._record = deque(_by_control(cells)), folder, record
        self._listed = {cell.run for cell in self._queue}
        self._started: set[str] = set()
        self._ended: set[str] = set()
        self._searches: dict[str, ScaleSearch] = {}
        self._waiting: dict[str, dict[str, Cell]] = defaultdict(dict)
        """By the name of a run, the searches that need it."""

    def __iter__(self) -> Iterator[Cell | None]:
        """Yield None while all that is left waits for a run that has started."""
        while self._queue or self._waiting:
            if not self._queue:
                yield None
            elif (cell := self._queue.popleft()).searches:
                self._advance(cell)
            elif cell.run not in self._started:
                self._started.add(cell.run)
                yield cell

    def take(self, cell: Cell, files: Files) -> None:
        """Store the result of a run, and go on with the searches that waited for it."""
        (self._record if cell.run in self._listed else self._folder.store)(cell, files)
        self._ended.add(cell.run)
        for waiting in self._waiting.pop(cell.run, {}).values():
            if waiting.run not in self._ended:
                self._advance(waiting)

    def _advance(self, cell: Cell) -> None:
        search = self._searches.get(cell.run) or ScaleSearch.of(make_config(cell.keys))
        assert search
        self._searches[cell.run] = search
        while wanted := search.wanted():
            missing = []
            for scale in wanted:
                summary = self._folder.summary(trial := _trial(cell, scale))
                if summary["status"] in FINISHED:
                    search.tried[scale] = summary
                elif trial.run in self._ended:
                    message = f"At attack-scale={scale}, in cells/{trial.run}: {summary['message']}"
                    return self._end(cell, failure(message, cause=summary.get("cause", "")))
                else:
                    missing.append(trial)
            for trial in reversed(missing):  # ahead of the other cells, so that this one ends soon
                self._waiting[trial.run][cell.run] = cell
                self._queue.appendleft(trial)
            if missing:
                return None
        worst = self._folder.of(_trial(cell, search.worst())).path
        files = {file.name: file.read_bytes() for file in worst.iterdir()}
        return self._end(cell, files | {SUMMARY: summary_bytes(search.summary())})

    def _end(self, cell: Cell, files: Files) -> None:
        self._ended.add(cell.run)
        del self._searches[cell.run]
        self._record(cell, files)


def _by_control(cells: Iterable[Cell]) -> Iterator[Cell]:
    """Bring together the cells that share a control, since a worker keeps only its last few."""
    groups = defaultdict(list)
    for cell in cells:
        shared = {key: value for key, value in cell.identity.items() if key not in ATTACK_KEYS}
        groups[name_of(shared) if cell.has_control else cell.run].append(cell)
    return chain.from_iterable(groups.values())


def _trial(cell: Cell, scale: Scale) -> Cell:
    trial, _ = make_cell(cell.keys | {"attack-scale": scale}, lambda *_: cell.app_digest)
    return trial
