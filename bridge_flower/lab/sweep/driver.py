"""Runs the cells that a folder lacks, and keeps the folder up to date."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from bridge_flower.lab.sweep import cluster
from bridge_flower.lab.sweep.cells import Cell
from bridge_flower.lab.sweep.folder import FINISHED, LOG, SweepFolder, write_table
from bridge_flower.lab.sweep.schedule import Schedule
from bridge_flower.lab.sweep.worker import REFUSED, Files, failure
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.data import load_data
from bridge_flower.runtime.search.ladder import MOST_AT_ONCE

_TABLE_SECONDS = 5
"""How stale the table may get. Writing it after every cell would slow a large sweep."""

Watch = Callable[[Cell, Mapping[str, Any]], None]
"""Is shown each cell that ends, with its summary."""


class Sweep:
    def __init__(self, title: str, cells: list[Cell], folder: SweepFolder) -> None:
        self.title, self.cells, self.folder = title, cells, folder
        self.runs: dict[str, Cell] = {}
        for cell in cells:
            self.runs.setdefault(cell.run, cell)
        self.summaries: dict[str, dict[str, Any]] = {}
        self._written = 0.0
        self.look()

    def look(self) -> None:
        self.summaries = {name: self.folder.summary(cell) for name, cell in self.runs.items()}

    @property
    def unfinished(self) -> list[Cell]:
        return [c for c in self.runs.values() if self.summaries[c.run]["status"] not in FINISHED]

    def add(self, cell: Cell) -> None:
        """Take in a cell that was not known at the start."""
        self.cells.append(cell)
        self.runs.setdefault(cell.run, cell)
        self.summaries[cell.run] = self.folder.summary(cell)

    def run(self, address: str | None, jobs: int | None, watch: Watch) -> None:
        """Run what is unfinished. The caller has claimed the folder."""
        for cell in self.unfinished:
            if cell.refusal:
                self.record(cell, failure(cell.refusal, cause=REFUSED), watch)
        if not (runnable := [cell for cell in self.unfinished if not cell.refusal]):
            self.write()
            return
        if address:  # a cluster gets all the cells at once, and queues them itself
            jobs = jobs or MOST_AT_ONCE * len(runnable)
        schedule = Schedule(runnable, self.folder, partial(self.record, watch=watch))
        with self.pool(runnable, address, jobs) as pool:
            for cell, files in cluster.results(schedule, pool):
                schedule.take(cell, files)

    @contextmanager
    def pool(
        self, cells: list[Cell], address: str | None, jobs: int | None
    ) -> Iterator[cluster.Pool]:
        """Yield workers for cells like these. Write the folder's lists, however the block ends."""
        self.write()
        try:
            with cluster.connected(cells, address, jobs, self.folder.path / LOG) as pool:
                yield pool
        finally:
            self.write()

    def record(self, cell: Cell, files: Files, watch: Watch = lambda cell, summary: None) -> None:
        self.folder.store(cell, files)
        self.summaries[cell.run] = self.folder.summary(cell)
        watch(cell, self.summaries[cell.run])
        if time.monotonic() > self._written + _TABLE_SECONDS:
            self.write()

    def check_data(self) -> None:
        """Refuse a data set that cannot be loaded. One that is to be fetched is so fetched once."""
        configs = (make_config(cell.keys) for cell in self.unfinished if not cell.refusal)
        for config in {(c.dataset, c.data_dir, c.task): c for c in configs if not c.app}.values():
            load_data(config)

    def write(self) -> None:
        """Write the list of cells and the table."""
        self.folder.write_listing(self.title, self.cells)
        write_table(self.folder, self.title, self.cells, self.summaries)
        self._written = time.monotonic()
