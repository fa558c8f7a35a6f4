"""The global generators of Python, NumPy and torch, which is what users' code draws from."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np

_TWISTER = slice(24, 24 + 624 * 8)
"""Where the Mersenne Twister's words lie in the state of torch's generator."""


def seed_from(number: int) -> None:
    random.seed(number)
    np.random.seed(number)
    if torch := sys.modules.get("torch"):
        # torch.manual_seed would also record a stack trace for CUDA, which takes far longer.
        torch.default_generator.manual_seed(number)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(number)


@contextmanager
def borrowed(seed: int) -> Iterator[None]:
    """Seed the generators for a block, and then put them back as they were."""
    pythons, numpys, torch = random.getstate(), np.random.get_state(), sys.modules.get("torch")
    gpus = range(torch.cuda.device_count() if torch and torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus) if torch else nullcontext():
            seed_from(seed)
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def seed_from_entropy() -> None:
    """Make what is drawn next impossible for anyone else to draw again."""
    random.seed()
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()  # of every GPU too, even one that is not yet in use
        # On a CPU only 32 bits of a seed count, and a neighbour could try them all.
        state = torch.get_rng_state()
        words = state.numpy()[_TWISTER]
        words[:] = np.frombuffer(os.urandom(len(words)), np.uint8)
        torch.set_rng_state(state)
