"""Worker processes on this machine. Each talks to this process over a pipe, and opens no port.

The standard library's pools cannot set a worker's environment before it imports NumPy, or say
which task a dead worker had.
"""

import itertools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path

from bridge_flower.flower.bundled.supervised import private_folder, supervised
from bridge_flower.lab.sweep.cells import Cell
from bridge_flower.lab.sweep.hardware import worker_variables
from bridge_flower.lab.sweep.worker import WORKER_DIED, Files, failure

_SERVE = "from bridge_flower.lab.sweep.worker import serve; serve({descriptor})"


class ProcessPool(ExitStack):
    def __init__(self, size: int, log: Path) -> None:
        super().__init__()
        log.write_bytes(b"")
        self.size, self._log = size, log
        self.running: dict[int, Cell] = {}
        """By the number of its worker."""
        self._workers: dict[int, _Worker] = {}

    def start(self, cell: Cell) -> None:
        number = next(number for number in itertools.count() if number not in self.running)
        variables, worker = worker_variables(cell, number), self._workers.get(number)
        # An idle worker's pipe has something to read only if the worker has died.
        if not worker or worker.pipe.poll() or worker.variables != variables:
            if worker:
                worker.close()
            worker = self._workers[number] = self.enter_context(_Worker(variables, self._log))
        with suppress(OSError):  # it has died just now, which `ended` will say
            worker.pipe.send((cell.keys, cell.app_digest))
        self.running[number] = cell

    def ended(self, seconds: float) -> Iterator[tuple[Cell, Files]]:
        pipes = {number: self._workers[number].pipe for number in self.running}
        ready = wait(pipes.values(), seconds)
        for number in (number for number, pipe in pipes.items() if pipe in ready):
            try:
                files = pipes[number].recv()
            except (EOFError, OSError):
                files = failure(f"{WORKER_DIED} See {self._log}.")
            yield self.running.pop(number), files


class _Worker(ExitStack):
    def __init__(self, variables: dict[str, str], log: Path) -> None:
        super().__init__()
        self.variables = variables
        self.pipe, theirs = Pipe()
        self.enter_context(self.pipe)
        with theirs, log.open("ab") as output:
            code = _SERVE.format(descriptor=theirs.fileno())
            command = ["command", sys.executable, "-P", "-c", code]
            self.enter_context(
                supervised(private_folder(), command, output, variables, [theirs.fileno()])
            )
