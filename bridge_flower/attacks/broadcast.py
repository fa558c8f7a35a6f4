"""Attacks that need no knowledge: noise, garbage and silence."""

import numpy as np
from numpy.random import Generator

from bridge_flower.common import Packet, Vector


def gaussian(like: Vector, scale: float, rng: Generator) -> Packet:
    """Fresh noise from N(0, scale²)."""
    return (scale * rng.standard_normal(like.shape, np.float32)).astype(like.dtype, copy=False)


def uniform(like: Vector, scale: float, rng: Generator) -> Packet:
    """Fresh noise from (−scale, 0)."""
    return rng.uniform(-scale, 0, like.shape).astype(like.dtype)


def nan(like: Vector, scale: float, rng: Generator) -> Packet:
    """NaN and infinities."""
    return np.asarray(rng.choice([np.nan, np.inf, -np.inf], like.shape), like.dtype)


def huge(like: Vector, scale: float, rng: Generator) -> Packet:
    """Finite values, so that validation passes them, whose sum or square overflows."""
    largest = min(3e38, float(np.finfo(like.dtype).max))
    return np.asarray(rng.choice([-largest, largest], like.shape), like.dtype)


def malformed(like: Vector, scale: float, rng: Generator) -> Packet:
    """A vector of the wrong size, or junk bytes."""
    return np.zeros(like.size + 1, like.dtype) if rng.random() < 0.5 else rng.bytes(like.nbytes)


def silent(like: Vector, scale: float, rng: Generator) -> Packet:
    """Nothing."""
    return None
