"""`bridge-flower sweep`."""

from pathlib import Path
from typing import Annotated

import typer

from bridge_flower.cli.arguments import Assignments, Cluster
from bridge_flower.cli.exits import FAILED, stop


def sweep(
    file: Annotated[Path, typer.Argument(metavar="FILE.toml")],
    assignments: Assignments = None,
    quick: Annotated[bool, typer.Option("--quick", help="Apply the file's [quick] keys.")] = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The sweep's folder; runs/FILE or runs/FILE.quick."),
    ] = None,
    address: Cluster = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Cells at once; one per core or GPU.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cells, and stop.")] = False,
) -> None:
    """Run a grid of simulations. The same command again runs only what is missing.

    Exits with 0 if every cell completed or diverged, 1 if any failed, 2 on bad input, and 130 if
    it was interrupted.
    """
    from bridge_flower.cli.lab import sweep_display
    from bridge_flower.lab.sweep.cells import make_cells
    from bridge_flower.lab.sweep.cluster import check_address
    from bridge_flower.lab.sweep.driver import Sweep
    from bridge_flower.lab.sweep.folder import SweepFolder
    from bridge_flower.lab.sweep.grid import read_grid, stem_of

    grid = read_grid(file, assignments or [], quick)
    folder = SweepFolder(out or Path("runs", stem_of(file) + ".quick" * quick))
    grid = grid.continuing(folder.runs())
    cells = folder.with_removed_methods(make_cells(grid, grid.baselines))
    work = Sweep(grid.title, cells, folder)
    if dry_run:
        sweep_display.list_cells(work)
        return
    if address is None:
        work.check_data()
    elif work.unfinished:
        check_address(address)
    with folder.claimed():
        work.look()  # another driver may have had the folder until now
        with sweep_display.progress(work) as watch:
            work.run(address, jobs, watch)
    sweep_display.summarise(work)
    if failed := len(work.unfinished):
        stop(f"Error: {failed:,} of the runs failed. The same command tries them again.", FAILED)
