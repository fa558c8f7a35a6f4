"""What a cell needs of its worker's machine."""

import os
import re
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from bridge_flower.common import ConfigError
from bridge_flower.common.gpu import CPU
from bridge_flower.common.threads import cores
from bridge_flower.lab.sweep.cells import Cell
from bridge_flower.tasks.app.project import Project

ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"], "1"
)
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"

_GPU_WORDS = re.compile(
    rb"cuda|gpu|accelerat|\b(cupy|jax|keras|tensorflow|transformers)\b|lightning", re.IGNORECASE
)


def uses_gpu(cell: Cell) -> bool:
    """For an app this is a guess. It decides what is reserved, and hides no GPU from the app."""
    if app := cell.keys.get("app"):
        return _mentions_gpu(app)
    return bool(cell.keys.get("device", CPU) != CPU)


def default_jobs(cells: Sequence[Cell]) -> int:
    """Return how many cells like these this machine runs at once: one on each core, or each GPU."""
    return min([cores(), *(len(gpus) for gpus in map(_gpus_for, cells) if gpus)])


def worker_variables(cell: Cell, worker: int) -> dict[str, str]:
    """Every local worker sees every GPU, but each has another as its first, which `cuda` means."""
    if len(gpus := _gpus_for(cell)) < 2:
        return ONE_THREAD
    first = worker % len(gpus)
    return ONE_THREAD | {_VISIBLE_GPUS: ",".join(gpus[first:] + gpus[:first])}


def _gpus_for(cell: Cell) -> list[str]:
    """Return the local GPUs among which a cell may choose."""
    gpus = _local_gpus() if uses_gpu(cell) else []
    number = cell.keys.get("device", CPU).partition(":")[2]
    return gpus[int(number) :][:1] if number else gpus


@cache
def _local_gpus() -> list[str]:
    """Return this process's GPUs, as `CUDA_VISIBLE_DEVICES` names them."""
    if not find_spec("torch"):
        return []
    import torch

    count = torch.cuda.device_count()
    named = os.environ.get(_VISIBLE_GPUS)
    return named.split(",")[:count] if named else list(map(str, range(count)))


@cache
def _mentions_gpu(app: str) -> bool:
    try:
        sources = Project.read(Path(app), {}).sources()
        return any(_GPU_WORDS.search(file.read_bytes()) for file in sources)
    except (ConfigError, OSError):
        return False  # its worker will say what is wrong
