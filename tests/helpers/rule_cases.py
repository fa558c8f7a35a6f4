"""BRIDGE's rules, and the stacks of vectors that rules are tried on."""

import numpy as np
import oracles
import pytest

from bridge_flower.rules import Bulyan, Krum, Median, TrimmedMean

RULES = [Bulyan, Krum, Median, TrimmedMean]

every_rule = pytest.mark.parametrize("kind", RULES)
both_forms = pytest.mark.parametrize("form", ["node", "server"])
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def apply(rule, form, own, rows):
    return rule(own, rows) if form == "node" else rule.aggregate(rows)


def assert_agrees(rule, form, own, rows, scale=1.0):
    result = apply(rule, form, own, rows)
    expected = oracles.screen(rule, own, rows) if form == "node" else oracles.aggregate(rule, rows)
    assert result.dtype == own.dtype
    tolerance = 0 if isinstance(rule, Krum) else 16 * np.finfo(own.dtype).eps
    np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance * scale)


def spread(rng, shape):
    # On a grid, so that float32 and float64 agree on which value is nearer to a median.
    return np.round(rng.standard_normal(shape) * 2**16) / 2**16


def tied(rng, shape):
    """Few distinct values, and whole rows repeated."""
    return rng.integers(-2, 3, shape)[rng.integers(shape[0], size=shape[0])]


def near_consensus(rng, shape):
    """Far from zero and close together, where ‖x‖² + ‖y‖² − 2x·y is all rounding error."""
    return 100 + rng.integers(-200, 200, shape) / 2**14


def corrupt(rows, count, rng):
    """Overwrite some rows, in all coordinates or in one. Return the others."""
    faulty = rng.choice(len(rows), count, replace=False)
    for row in faulty:
        values = [[np.nan], [np.inf, -np.inf], [3e38], [-3e38], [3e38, -3e38]][rng.integers(5)]
        where = slice(None) if rng.random() < 0.7 else [rng.integers(rows.shape[1])]
        rows[row, where] = rng.choice(values, rows[row, where].shape)
    return np.delete(rows, faulty, axis=0)


def spy(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: calls.append(given) or real(*given))
    return calls
