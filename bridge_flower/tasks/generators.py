"""The global generators of Python, NumPy and torch, which is what users' code draws from."""

import os
import random
import sys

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
