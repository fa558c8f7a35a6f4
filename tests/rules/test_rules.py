"""The rules' arithmetic, against the plain definitions in `oracles`."""

import doctest
import subprocess
import sys

import numpy as np
import oracles
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rule_cases import (
    apply,
    assert_agrees,
    both_dtypes,
    both_forms,
    corrupt,
    every_rule,
    near_consensus,
    spread,
    tied,
)

from bridge_flower.rules import Bulyan, Krum, Median, Rule, TrimmedMean
from bridge_flower.rules.stacks.backends import stack_of

# Around one cache line of float64 and of float32, and one and two of the kernels' blocks.
LENGTHS = [1, 2, 7, 8, 9, 15, 16, 17, 31, 33, 255, 256, 257, 513]
seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
# The kernel changes above a trim of 4.
cases = given(
    b=st.integers(0, 6), spare=st.integers(0, 5), length=st.sampled_from(LENGTHS), rng=seeds
)


def least(rule, form):
    return oracles.least(rule, form, rule.b)


@every_rule
@both_forms
@both_dtypes
@pytest.mark.parametrize("draw", [spread, tied, near_consensus])
@settings(max_examples=30)
@cases
def test_agrees_with_its_definition(kind, form, dtype, draw, b, spare, length, rng):
    rows = draw(rng, (1 + least(kind(b), form) + spare, length)).astype(dtype)
    assert_agrees(kind(b), form, rows[0], rows[1:])


@every_rule
@both_forms
@both_dtypes
@pytest.mark.parametrize("b", [0, 1, 2, 3, 4, 5])
def test_agrees_at_the_least_neighbourhood_and_every_edge_length(kind, form, dtype, b):
    rng = np.random.default_rng(b)
    for length in LENGTHS:
        rows = spread(rng, (1 + least(kind(b), form), length)).astype(dtype)
        assert_agrees(kind(b), form, rows[0], rows[1:])


@every_rule
@both_forms
@both_dtypes
@settings(max_examples=40)
@cases
def test_agrees_with_up_to_b_rows_that_are_huge_or_not_finite(
    kind, form, dtype, b, spare, length, rng
):
    count = max(least(kind(b), form), 2 * b + 3) + spare
    if form == "node" and kind in (Krum, Bulyan):
        length = max(length, 2)  # on a line, sums of distances tie, and rounding picks the winner
    rows = spread(rng, (1 + count, length)).astype(dtype)
    corrupt(rows[1:], rng.integers(min(b, 1), b + 1), rng)
    assert_agrees(kind(b), form, rows[0], rows[1:])


@pytest.mark.parametrize("kind", [TrimmedMean, Median, Bulyan])
@both_forms
@both_dtypes
@pytest.mark.parametrize("draw", [spread, near_consensus])
@settings(max_examples=30)
@cases
def test_stays_within_the_honest_range(kind, form, dtype, draw, b, spare, length, rng):
    count = max(least(kind(b), form), 2 * b + 1) + spare
    rows = draw(rng, (1 + count, length)).astype(dtype)
    honest = corrupt(rows[1:], b, rng)
    if form == "node":
        honest = np.vstack([honest, rows[0]])
    result = apply(kind(b), form, rows[0], rows[1:])
    assert np.all((honest.min(axis=0) <= result) & (result <= honest.max(axis=0)))


@every_rule
@both_forms
@both_dtypes
@pytest.mark.parametrize("b", [1, 5])
def test_a_consensus_is_kept_exactly_even_where_its_sum_overflows(kind, form, dtype, b):
    limits = np.finfo(dtype)
    own = np.resize(np.array([0.1, -1 / 3, limits.max, limits.min, limits.tiny], dtype), 40)
    result = apply(kind(b), form, own, np.tile(own, (23, 1)))
    np.testing.assert_array_equal(result, own)


@pytest.mark.parametrize("kind", [Krum, Bulyan])
@both_forms
@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_distances_survive_squares_beyond_float32(kind, form, scale):
    rows = (scale * spread(np.random.default_rng(0), (12, 20))).astype(np.float32)
    assert_agrees(kind(2), form, rows[0], rows[1:], scale)


@pytest.mark.parametrize(
    ("rule", "own", "neighbours", "expected"),
    [
        pytest.param(TrimmedMean(1), 100, [1, 2, 3, 9], 35, id="T never trims its own value"),
        pytest.param(TrimmedMean(0), 1, [2, 6], 3, id="T with b=0 is the mean"),
        pytest.param(Median(), 0, [1, 2, 100], 1.5, id="M counts its own value"),
        pytest.param(Krum(0), 2, [0, 3, 9], 3, id="K measures against its own, but never picks it"),
        pytest.param(Krum(0), 0, [1, -1, 50], 1, id="K gives a tie to the first"),
        pytest.param(Krum(0), 0, [-1, 1, 50], -1, id="K gives a tie to the first, reversed"),
        # 1 scores 1 + 5 = 6 and 20 scores 3 + 4 = 7, but in squares it is 26 against 25.
        pytest.param(Krum(2), 99, [0, 1, 6, 17, 20, 24], 1, id="K does not square"),
        pytest.param(Bulyan(2), 70, range(9), 70, id="B at 4b + 1 keeps its own"),
    ],
)
def test_screens_as_computed_by_hand(rule, own, neighbours, expected):
    assert rule(np.array([own], float), np.array(neighbours, float)[:, None]) == [expected]


@pytest.mark.parametrize(
    ("rule", "vectors", "expected"),
    [
        (TrimmedMean(1), [100, 1, 2, 3, 10], 5),
        (Median(), [0, 1, 2, 100], 1.5),
        # 20 scores 9 + 16 + 196 = 221, 6 scores 25 + 36 + 121 = 182, 17 scores 9 + 49 + 121 = 179.
        (Krum(1), [0, 1, 6, 17, 20, 24], 17),
        # Krum picks 4, 2, 8, 0, 16. Nearest to their median are 4, 2 and, of 0 and 8, the lower.
        (Bulyan(1), [0, 2, 4, 8, 16, 40, 1000], 2),
    ],
)
def test_aggregates_as_computed_by_hand(rule, vectors, expected):
    assert rule.aggregate(np.array(vectors, float)[:, None]) == [expected]


@pytest.mark.parametrize(
    ("valid", "dropped", "expected"),
    [
        pytest.param([1, 2, 4, 8, 16], 1, 4 / 2, id="enough are left, so b stays 2"),
        pytest.param([1, 2, 4, 8], 2, 6 / 3, id="b falls to 1, not by both drops"),
        pytest.param([1, 8], 3, 9 / 3, id="b falls to 0"),
        pytest.param([], 5, 0, id="none is left, so the node keeps its own"),
    ],
)
def test_drops_lower_b_only_as_far_as_needed(valid, dropped, expected):
    own, neighbours = np.zeros(1), np.array([np.nan] * dropped + valid)[:, None]
    result = TrimmedMean(2)(own, neighbours)
    assert result == [expected]
    assert not np.shares_memory(result, own)


@every_rule
@both_forms
def test_a_drop_from_the_least_neighbourhood_agrees_with_the_definition(kind, form):
    rows = spread(np.random.default_rng(0), (1 + max(least(kind(2), form), 2), 5))
    rows[1, 3] = np.nan
    assert_agrees(kind(2), form, rows[0], rows[1:])


@every_rule
def test_a_server_with_nothing_valid_says_so(kind):
    with pytest.raises(ValueError, match="only 0 of 7 vectors"):
        kind(1).aggregate(np.full((7, 2), np.nan))


@every_rule
@both_forms
@pytest.mark.parametrize("b", [0, 1, 3])
def test_too_few_is_an_error_that_names_both_numbers(kind, form, b):
    rule, needed = kind(b), least(kind(b), form)
    assert (rule.min_neighbours if form == "node" else rule.min_vectors) == needed
    with pytest.raises(ValueError, match=rf"needs {needed} \w+; got {needed - 1}\."):
        apply(rule, form, np.zeros(2), np.zeros((needed - 1, 2)))


@pytest.mark.parametrize("b", [-1, 1.5, "2", True, None])
def test_b_must_be_a_count(b):
    with pytest.raises(ValueError, match="b is a number of faults"):
        TrimmedMean(b)


@every_rule
@both_forms
@both_dtypes
def test_inputs_are_neither_changed_nor_shared(kind, form, dtype):
    rows = spread(np.random.default_rng(0), (10, 300)).astype(dtype)
    rows[4] = np.nan
    before = rows.copy()
    result = apply(kind(1), form, rows[0], rows[1:])
    np.testing.assert_array_equal(rows, before)
    assert not np.shares_memory(result, rows)


@pytest.mark.parametrize("wires", range(1, 18))
def test_networks_rank_every_column_of_zeros_and_ones(wires):
    """A comparator network that ranks all of these ranks any numbers."""
    columns = ((np.arange(2**wires) >> np.arange(wires)[:, None]) & 1).astype(np.float32)
    ranked, stack = np.sort(columns, axis=0), stack_of([row] for row in columns)
    for trim in range((wires + 1) // 2):
        np.testing.assert_allclose(
            stack.trimmed_mean(trim)[0], ranked[trim : wires - trim].mean(axis=0), rtol=1e-6
        )


@pytest.mark.parametrize("wires", [*range(18, 70), 127, 128, 129, 300, 512, 513, 1000, 1025])
def test_wide_networks_rank_as_a_sort_does(wires):
    rng = np.random.default_rng(wires)
    own, *rows = rng.integers(-1000, 1000, (wires + 1, 90)).astype(float)
    ranked, stack = np.sort(rows, axis=0), stack_of([row] for row in rows)
    for trim in (5, 8, wires // 10, wires // 4, (wires - 1) // 2):
        expected = np.vstack([ranked[trim : wires - trim], own]).mean(axis=0)
        np.testing.assert_array_equal(stack.trimmed_mean(trim, stack_of([[own]]))[0], expected)


@every_rule
def test_the_example_in_its_docstring_runs(kind):
    assert issubclass(kind, Rule)
    failed, attempted = doctest.testmod(sys.modules[kind.__module__])
    assert attempted
    assert not failed


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import bridge_flower.rules", {"torch", "ray", "matplotlib", "numba", "flwr"}),
        (
            "import numpy; from bridge_flower.rules import Median;"
            "Median()(numpy.zeros(3), numpy.ones((4, 3)))",
            {"torch", "flwr"},
        ),
    ],
    ids=["importing", "screening arrays"],
)
def test_heavy_packages_are_not_loaded(code, unwanted):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert "bridge_flower" in loaded
    assert not loaded & unwanted
