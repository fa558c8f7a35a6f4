"""Torch's settings are the whole process's. These change them, and then restore them."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from bridge_flower.tasks.generators import seed_from_entropy

_LOCK = threading.RLock()


@contextmanager
def one_thread() -> Iterator[None]:
    """On a small network, threads mostly wait for each other: for long, on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def exact_cudnn(device: torch.device) -> Iterator[None]:
    """Make our own convolutions repeatable, and keep cuDNN from rounding their inputs to TF32."""
    if device.type == "cpu":
        yield
        return
    cudnn = torch.backends.cudnn
    with _LOCK, cudnn.flags(cudnn.enabled, benchmark=False, deterministic=True, allow_tf32=False):
        yield


@contextmanager
def seeded(seed: int | None, gpu: torch.device | None = None) -> Iterator[None]:
    """Run the user's code so that it draws and computes the same numbers in every process.

    With None for the seed, it draws from the system's entropy. Either holds for the global
    generators of Python and NumPy too, from which many transforms draw.
    """
    gpus = [gpu] if gpu and gpu.type == "cuda" else []
    with _LOCK, one_thread(), torch.random.fork_rng(devices=gpus), seeded_outside_torch(seed or 0):
        if seed is None:
            seed_from_entropy()
        else:
            torch.default_generator.manual_seed(seed)
            for each in gpus:
                with torch.cuda.device(each):
                    torch.cuda.manual_seed(seed)
        with _fixed_kernels() if gpu and gpu.type != "cpu" else nullcontext():
            yield


@contextmanager
def seeded_outside_torch(seed: int) -> Iterator[None]:
    with _LOCK:
        pythons, numpys = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(pythons)
            np.random.set_state(numpys)


def generator_states() -> tuple[object, object, object]:
    """Return the states of the global generators of torch, Python and NumPy, to be compared."""
    _, key, *place = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), (bytes(key), *place)  # type: ignore[arg-type]


@contextmanager
def _fixed_kernels() -> Iterator[None]:
    """Have torch and cuDNN use repeatable kernels, and not choose among them by timing.

    Torch warns of an operation that has none. The precision stays the user's to set.
    """
    mode, benchmark = torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark
    torch.set_deterministic_debug_mode(mode or "warn")
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        torch.backends.cudnn.benchmark = benchmark
