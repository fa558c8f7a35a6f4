"""The three parts of a step of DP-SGD (Abadi et al., CCS 2016): sampling, clipping and noise."""

import os
from collections.abc import Callable

import numpy as np

from bridge_flower.common import Indices, Vector

Uniform = Callable[[int], Vector]
"""Draws so many float64 from [0, 1)."""


def from_entropy(count: int) -> Vector:
    """NumPy's generators are not cryptographic, whatever seeds them."""
    return (np.frombuffer(os.urandom(8 * count), np.uint64) >> 11) / 2**53


def poisson_sample(rows: Indices, rate: float, uniform: Uniform) -> Indices:
    """Take each row by itself, with probability `rate`. The result may be empty."""
    return rows[uniform(len(rows)) < rate]


def clip_factors(squared_norms: Vector, clip_norm: float) -> Vector:
    """Return what shortens each gradient to `clip_norm`, or 0 if it is not finite."""
    factors = clip_norm / np.maximum(np.sqrt(squared_norms), clip_norm)
    return np.where(np.isfinite(squared_norms), factors, 0)


def gaussian(count: int, uniform: Uniform) -> Vector:
    """Return standard normal numbers, by Box and Muller's transform."""
    first, second = uniform(count + count % 2).reshape(2, -1)
    radii, angles = np.sqrt(-2 * np.log1p(-first)), 2 * np.pi * second
    return np.concatenate([radii * np.cos(angles), radii * np.sin(angles)])[:count]
