"""Runs the cells that a folder lacks, and keeps the folder up to date."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import psutil

from bridge_flower.common import ConfigError
from bridge_flower.lab.sweep import cluster
from bridge_flower.lab.sweep.cells import Cell
from bridge_flower.lab.sweep.folder import FINISHED, LOG, SweepFolder
from bridge_flower.lab.sweep.table import write_table
from bridge_flower.lab.sweep.worker import Files, failure
from bridge_flower.runtime.config import make_config
from bridge_flower.runtime.plan import sketch_plan

_TABLE_SECONDS = 5
"""How stale the table may get. Writing it after every cell would slow a large sweep."""


class Sweep:
    def __init__(self, title: str, cells: list[Cell], folder: SweepFolder) -> None:
        self.title, self.cells, self.folder = title, cells, folder
        self.runs: dict[str, Cell] = {}
        for cell in cells:
            self.runs.setdefault(cell.run, cell)
        self.summaries: dict[str, dict[str, Any]] = {}
        self.look()

    def look(self) -> None:
        self.summaries = {name: self.folder.summary(cell) for name, cell in self.runs.items()}

    @property
    def unfinished(self) -> list[Cell]:
        return [c for c in self.runs.values() if self.summaries[c.run]["status"] not in FINISHED]

    def run(
        self,
        address: str | None,
        jobs: int | None,
        watch: Callable[[Cell, Mapping[str, Any]], None],
    ) -> None:
        """Run what is unfinished. The caller has claimed the folder."""

        def record(cell: Cell, files: Files) -> None:
            self.folder.store(cell, files)
            self.summaries[cell.run] = self.folder.summary(cell)
            watch(cell, self.summaries[cell.run])

        self.folder.write_listing(self.title, self.cells)
        runnable = [cell for cell in self.unfinished if not cell.refusal]
        jobs = min(len(runnable), jobs or (len(runnable) if address else _cores()))
        try:
            for cell in self.unfinished:
                if cell.refusal:
                    record(cell, failure(cell.refusal))
            written = self._write_table()
            if runnable:
                with cluster.connected(runnable, address, jobs, self.folder.path / LOG):
                    for cell, files in cluster.results(runnable, jobs):
                        record(cell, files)
                        if time.monotonic() > written + _TABLE_SECONDS:
                            written = self._write_table()
        finally:
            self._write_table()

    def check_data(self) -> None:
        """Refuse a data set that no cell can load. One that is to be fetched is so fetched once."""
        users: dict[tuple[object, ...], list[Cell]] = defaultdict(list)
        for cell in self.runs.values():
            if not cell.refusal:
                users[tuple(map(cell.keys.get, ("dataset", "data-dir", "task")))].append(cell)
        unfinished = {cell.run for cell in self.unfinished}
        for cells in users.values():
            if all(cell.run in unfinished for cell in cells):  # none has yet loaded it
                _load_for_any(cells)

    def _write_table(self) -> float:
        write_table(self.folder, self.title, self.cells, self.summaries)
        return time.monotonic()


def _load_for_any(cells: Sequence[Cell]) -> None:
    errors = []
    for cell in cells:
        try:
            _ = sketch_plan(make_config(cell.keys)).task
        except ConfigError as error:
            errors.append(error)
        else:
            return
    raise errors[0]


def _cores() -> int:
    process = psutil.Process()
    usable = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else None
    return usable or psutil.cpu_count() or 1
