"""Where cells run: in worker processes on this machine, or on a Ray cluster that the user names."""

import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from urllib.parse import urlsplit

from bridge_flower.common import ConfigError
from bridge_flower.common.stopping import raise_if_stopped
from bridge_flower.lab.sweep.cells import Cell
from bridge_flower.lab.sweep.hardware import default_jobs
from bridge_flower.lab.sweep.process_pool import ProcessPool
from bridge_flower.lab.sweep.ray_pool import RayPool
from bridge_flower.lab.sweep.worker import Files

_CONNECT_SECONDS = 10

Pool = ProcessPool | RayPool


def check_address(address: str) -> None:
    """Refuse an address at which nothing listens, which Ray would go on trying for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port) or parts.scheme not in ("", "ray"):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise ConfigError(
            f"--address {address:.60} is not valid. Write HOST:PORT, ray://HOST:PORT or auto."
        ) from None
    except OSError as error:
        raise ConfigError(
            f"No Ray answers at {address:.60} ({error.strerror or error}). Start the cluster, or "
            "leave out --address to use this machine."
        ) from None


def connected(
    cells: Sequence[Cell], address: str | None, jobs: int | None, log: Path
) -> AbstractContextManager[Pool]:
    """Return a pool for cells like these, to use in a block. Local workers print to `log`."""
    if address:
        return RayPool(cells, address, jobs).open()
    return ProcessPool(jobs or default_jobs(cells), log)


def results(cells: Iterable[Cell | None], pool: Pool) -> Iterator[tuple[Cell, Files]]:
    """Run as many cells at a time as the pool takes, and yield each as it ends.

    A cell is taken only when there is room, so it may depend on the results so far. None says
    that there is no other until a running one has ended.
    """
    waiting = iter(cells)
    while True:
        raise_if_stopped()
        while len(pool.running) < pool.size and (cell := next(waiting, None)):
            pool.start(cell)
        if not pool.running:
            return
        yield from pool.ended(seconds=1)
