"""Cells as tasks on the user's Ray cluster."""

import logging
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from bridge_flower.common import require
from bridge_flower.flower.bundled.launcher import KEEP_GPUS
from bridge_flower.lab.sweep.cells import Cell
from bridge_flower.lab.sweep.hardware import ONE_THREAD, uses_gpu
from bridge_flower.lab.sweep.users_files import users_names
from bridge_flower.lab.sweep.worker import WORKER_DIED, Files, failure, run_cell


class RayPool:
    def __init__(self, cells: Sequence[Cell], address: str, jobs: int | None) -> None:
        require("ray", "--address")
        os.environ.update(KEEP_GPUS, RAY_USAGE_STATS_ENABLED="0")  # or it warns of GPUs
        import ray  # only now, since it reads the environment as it is imported

        self._ray: Any = ray
        self._cells, self._address, self._jobs = cells, address, jobs
        self.running: dict[Any, Cell] = {}
        # A cell that kills its worker would do so again.
        self._on_cpu = self._ray.remote(num_cpus=1, max_retries=0)(run_cell)
        # Asked for here, a GPU gets a new worker for each call. Asked for in `options`, it may get
        # one in which CUDA has started on another GPU, and which keeps its memory afterwards.
        self._on_gpu = self._ray.remote(num_cpus=1, num_gpus=1, max_retries=0)(run_cell)

    @contextmanager
    def open(self) -> Iterator[Self]:
        with ExitStack() as stack:
            code = stack.enter_context(_users_code(self._cells))
            environment = {"env_vars": ONE_THREAD | KEEP_GPUS}
            on_sigterm = signal.getsignal(signal.SIGTERM)
            stack.callback(self._ray.shutdown)
            try:
                self._ray.init(
                    self._address,
                    runtime_env=environment | ({"working_dir": code} if code else {}),
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
            except (ConnectionError, RuntimeError, ValueError, self._ray.exceptions.RayError) as e:
                reason = " ".join(str(e).split())
                raise ConnectionError(f"Cannot join the Ray at {self._address}: {reason}") from None
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own would skip the last words
            yield self

    @cached_property
    def size(self) -> int:
        resources = self._ray.cluster_resources()
        kinds = ["CPU", "GPU"] if any(map(self._takes_gpu, self._cells)) else ["CPU"]
        return self._jobs or max(1, min(int(resources.get(kind, 1)) for kind in kinds))

    def start(self, cell: Cell) -> None:
        task = self._on_gpu if self._takes_gpu(cell) else self._on_cpu
        self.running[task.remote(cell.keys, cell.app_digest)] = cell

    def ended(self, seconds: float) -> Iterator[tuple[Cell, Files]]:
        ray = self._ray
        for ended in ray.wait(list(self.running), timeout=seconds)[0]:
            try:
                files = ray.get(ended)
            except ray.exceptions.RayTaskError as error:
                files = failure(f"Its worker could not run it: {error.cause!r:.300}", str(error))
            except ray.exceptions.RayError as error:
                files = failure(f"{WORKER_DIED} Ray says {type(error).__name__}.", str(error))
            yield self.running.pop(ended), files

    def _takes_gpu(self, cell: Cell) -> bool:
        """Where there is none to wait for, the cell runs without, and says so if it cannot."""
        return uses_gpu(cell) and "GPU" in self._ray.cluster_resources()


@contextmanager
def _users_code(cells: Sequence[Cell]) -> Iterator[str | None]:
    """Yield a copy of the working directory's modules, and of the packages that the cells name."""
    modules = (name.rpartition(":")[0] for name in users_names(cell.keys for cell in cells))
    named = {module.partition(".")[0] for module in modules if not module.endswith(".py")}
    if not any(Path(name).is_dir() or Path(f"{name}.py").is_file() for name in named):
        yield None
        return
    packages = {file.parent.name for file in Path().glob("*/__init__.py")} | named
    files = [*Path().glob("*.py"), *(f for name in packages for f in Path(name).rglob("*.py"))]
    with tempfile.TemporaryDirectory() as copy:
        for file in filter(Path.is_file, files):
            Path(copy, file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, Path(copy, file))
        yield copy
