"""A sweep's folder, filled in this process and so without Ray's start-up."""

from pathlib import Path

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
