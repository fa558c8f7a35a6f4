"""A sweep's folder, filled in this process and so without the start-up of workers."""

import signal
from contextlib import nullcontext
from itertools import takewhile
from pathlib import Path

from bridge_flower.lab.sweep import cluster
from bridge_flower.lab.sweep.cells import make_cells
from bridge_flower.lab.sweep.folder import SweepFolder
from bridge_flower.lab.sweep.grid import read_grid
from bridge_flower.lab.sweep.worker import run_cell


def swept(text, *assignments, quick=False):
    Path("s.toml").write_text(text, encoding="utf-8")
    grid = read_grid(Path("s.toml"), assignments, quick)
    cells, folder = make_cells(grid, grid.baselines), SweepFolder(Path("runs/s"))
    with folder.claimed():
        folder.write_listing(grid.title, cells)
        for cell in {cell.run: cell for cell in cells}.values():
            folder.store(cell, run_cell(cell.keys))
    return folder.path


def without_ray(monkeypatch):
    """Have the commands run their cells in this process. Return the list of those that ran."""
    ran = []

    def results(cells, pool):
        for cell in takewhile(bool, cells):
            ran.append(cell)
            yield cell, run_cell(cell.keys, cell.app_digest)

    monkeypatch.setattr(cluster, "connected", lambda *_: nullcontext())
    monkeypatch.setattr(cluster, "results", results)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return ran
