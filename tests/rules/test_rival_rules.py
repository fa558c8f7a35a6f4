"""The rules beyond BRIDGE's four, against the plain definitions in `oracles`."""

import doctest
import sys

import networkx as nx
import numpy as np
import oracles
import pytest
from federation import LocalGrid, arrays, client_app, record
from rival_cases import KINDS, PLAIN, cases
from rule_cases import apply, both_dtypes, both_forms, corrupt, near_consensus, spread, tied

from bridge_flower import Bridge, ScreenedFedAvg, bridge_mod, rules
from bridge_flower.flower.dropin.graph.rule_text import describe_rule, read_rule
from bridge_flower.rules import (
    ARC,
    IOS,
    NNA,
    NNM,
    Bucketing,
    CenteredClipping,
    ClippedGossip,
    CSPlus,
    GeometricMedian,
    Median,
)


def each(kinds):
    return pytest.mark.parametrize("kind", kinds.values(), ids=list(kinds))


def assert_agrees(rule, form, rows):
    own, rows = rows[0], rows[1:]
    result = apply(rule, form, own, rows)
    expected = oracles.screen(rule, own, rows) if form == "node" else oracles.aggregate(rule, rows)
    assert result.dtype == own.dtype
    tolerance = 32 * np.finfo(own.dtype).eps
    np.testing.assert_allclose(result, expected, tolerance, tolerance, err_msg=repr(rule))


def test_every_rule_has_a_definition():
    others = {"Rule", "CustomRule", "ARC", "NNM", "Bucketing"}
    assert set(rules.__all__) - others == set(oracles.NODE) == set(oracles.SERVER)


@each(KINDS)
@both_forms
@both_dtypes
def test_agrees_with_its_definition(kind, form, dtype):
    for rule, shape, rng in cases(kind, form):
        for draw in (spread, tied, near_consensus):
            assert_agrees(rule, form, draw(rng, shape).astype(dtype))


@each(PLAIN)
@both_forms
@both_dtypes
def test_agrees_with_b_rows_that_are_huge_or_not_finite(kind, form, dtype):
    for rule, shape, rng in cases(kind, form, (1, 2, 3, 5), lambda b: 2 * b + 3):
        rows = spread(rng, shape).astype(dtype)
        corrupt(rows[1:], rule.b, rng)
        assert_agrees(rule, form, rows)


@each(KINDS)
@both_forms
@pytest.mark.parametrize(("dtype", "vast"), [(np.float32, 3e38), (np.float64, 1e308)])
def test_b_vast_rows_leave_the_result_near_the_honest_ones(kind, form, dtype, vast):
    for rule, shape, rng in cases(kind, form, (1, 2, 3), lambda b: 2 * b + 3):
        for values in ([vast], [vast, -vast], [vast, -vast, np.nan, np.inf]):
            rows = 10 + rng.uniform(-1, 1, shape).astype(dtype)
            rows[1 : 1 + rule.b] = rng.choice(values, (rule.b, 1))
            result = apply(rule, form, rows[0], rows[1:])
            assert np.all(abs(result - 10) < 3), (rule, values)


@each(KINDS)
@both_forms
def test_a_drop_from_the_least_neighbourhood_agrees_with_the_definition(kind, form):
    rows = spread(np.random.default_rng(0), (1 + oracles.least(kind(2), form, 2), 5))
    rows[1, 3] = np.nan
    assert_agrees(kind(2), form, rows)


@each(KINDS)
@both_forms
@both_dtypes
def test_a_consensus_is_kept_even_where_its_sum_overflows(kind, form, dtype):
    own = np.array([0.1, -1 / 3, 0, 0.9 * np.finfo(dtype).max], dtype)
    result = apply(kind(2), form, own, np.tile(own, (13, 1)))
    np.testing.assert_allclose(result, own, rtol=16 * np.finfo(dtype).eps)


@each(KINDS)
@both_forms
def test_too_few_is_an_error_that_names_both_numbers(kind, form):
    for rule in map(kind, [0, 1, 3]):
        needed = oracles.least(rule, form, rule.b)
        with pytest.raises(ValueError, match=rf"needs {needed} \w+; got {needed - 1}\."):
            apply(rule, form, np.zeros(2), np.zeros((needed - 1, 2)))


@each(KINDS)
@both_forms
def test_inputs_are_neither_changed_nor_shared(kind, form):
    rows = spread(np.random.default_rng(0), (10, 30))
    before = rows.copy()
    result = apply(kind(1), form, rows[0], rows[1:])
    np.testing.assert_array_equal(rows, before)
    assert not np.shares_memory(result, rows)


@pytest.mark.parametrize(
    ("rule", "neighbours", "expected"),
    [
        pytest.param(NNA(1), [1, -1], 1 / 2, id="nna gives a tie to the first"),
        pytest.param(IOS(1), [8, 9, 11], 17 / 3, id="ios never removes its own"),
        pytest.param(IOS(2), [-3, 4, 5, 100], 9 / 3, id="ios takes the mean anew"),
        pytest.param(CSPlus(0), [1, 101], 34, id="cs-plus with b=0 is the mean"),
        pytest.param(ClippedGossip(0), [1, 101], 34, id="clipped gossip with b=0 is the mean"),
        pytest.param(NNM(Median(1)), [1, 5, 100], 2, id="nnm mixes its own too"),
        pytest.param(Bucketing(Median(), size=3), [1, 2, 9], 2, id="a bucket leaves out its own"),
    ],
)
def test_screens_as_computed_by_hand(rule, neighbours, expected):
    assert rule(np.zeros(1), np.array(neighbours, float)[:, None]) == pytest.approx([expected])


def test_the_geometric_median_has_the_least_sum_of_distances():
    rng = np.random.default_rng(0)
    rows = rng.exponential(size=(9, 4))
    point = GeometricMedian(1, iterations=200).aggregate(rows)
    others = [*point + rng.normal(0, 1e-4, (50, 4)), np.median(rows, axis=0), rows.mean(axis=0)]
    sums = np.linalg.norm(rows - np.array([point, *others])[:, None], axis=2).sum(axis=1)
    assert sums[0] < sums[1:].min()


@pytest.mark.parametrize("rule", [ClippedGossip(1, radius=2), CenteredClipping(1, 2, 1)], ids=repr)
def test_with_a_fixed_radius_an_attacker_moves_a_node_by_its_share_of_it(rule):
    result = rule(np.zeros(2), np.array([[0, 0], [0, 0], [3e20, 4e20]]))
    np.testing.assert_allclose(result, np.array([0.6, 0.8]) * 2 / 4)


ROWS = spread(np.random.default_rng(0), (9, 5)) + np.eye(9)[3, :, None] * 1000


def layered(row):
    return {"weight": row[:4].reshape(2, 2), "bias": row[4:]}


def joined(model):
    return np.concatenate([values.ravel() for values in arrays(model).values()])


def assert_as_defined(rule, found, expected):
    """A strategy draws its own buckets, so of those only the outcome's range is known."""
    if "Bucketing" in repr(rule):
        assert 0 < abs(found).max() < 3
    else:
        np.testing.assert_allclose(found, expected)


@pytest.mark.usefixtures("server")
@each(KINDS)
def test_it_aggregates_in_screened_fedavg(kind):
    grid = LocalGrid([client_app(lambda _, node, round: layered(ROWS[node]))] * 9)
    result = ScreenedFedAvg(rule=kind(1)).start(grid, record(layered(np.zeros(5))), 1)
    assert_as_defined(kind(1), joined(result.arrays), oracles.aggregate(kind(1), ROWS))


@pytest.mark.usefixtures("server")
@each(KINDS)
def test_it_screens_at_the_nodes_of_a_bridge_strategy(kind):
    def train(own, node, round):
        return layered(ROWS[node]) if round == 1 else own

    grid = LocalGrid([client_app(train, [bridge_mod])] * 9)
    strategy = Bridge(nx.complete_graph(9), kind(1), consensus_steps=0)
    result = strategy.start(grid, record(layered(np.zeros(5))), 2)
    assert_as_defined(kind(1), joined(result.models[0]), oracles.screen(kind(1), ROWS[0], ROWS[1:]))


def test_a_chain_travels_to_the_nodes_with_all_its_options():
    rule = NNM(Bucketing(CenteredClipping(3, radius=0.5, iterations=7), size=4, seed=9))
    assert read_rule(describe_rule(rule)) == rule
    assert rule.b == 3


@pytest.mark.parametrize(
    ("kind", "first", "option", "values"),
    [
        (ClippedGossip, 1, "radius", [-1, np.nan, np.inf, "1", None, True]),
        (CenteredClipping, 1, "radius", [-1]),
        (CenteredClipping, 1, "iterations", [0, 1.5, True, 10**9]),
        (GeometricMedian, 1, "iterations", [0]),
        (GeometricMedian, 1, "smoothing", [0]),
        (Bucketing, Median(), "size", [0, 2.0]),
        (Bucketing, Median(), "seed", [-1]),
    ],
)
def test_a_bad_option_is_refused_by_name(kind, first, option, values):
    for value in values:
        with pytest.raises(ValueError, match=f"{option} must be a"):
            kind(first, **{option: value})


@pytest.mark.parametrize("kind", [ARC, NNM, Bucketing])
@pytest.mark.parametrize("inner", [2, Median, "median"])
def test_a_pre_aggregator_needs_a_rule(kind, inner):
    with pytest.raises(TypeError, match="rule must be a rule"):
        kind(inner)


@pytest.mark.parametrize("module", sorted({type(kind(1)).__module__ for kind in KINDS.values()}))
def test_the_example_in_its_docstring_runs(module):
    failed, attempted = doctest.testmod(sys.modules[module])
    assert attempted
    assert not failed
