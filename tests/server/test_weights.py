"""Weights by `num-examples` at a server."""

from fractions import Fraction

import numpy as np
import pytest
from federation import LocalGrid, client_app, record
from flwr.serverapp.strategy import FedAvg
from hypothesis import given
from hypothesis import strategies as st

from bridge_flower import ConfigError, Screened
from bridge_flower.defences.memoryless import ByRule
from bridge_flower.rules import NNM, GeometricMedian, Krum, Median, TrimmedMean
from bridge_flower.server.models import screen_models
from bridge_flower.server.screening import Screening
from bridge_flower.server.weights import capped

SHARES = st.floats(0.01, 0.499)
CLAIMS = st.integers(-5, 10**4) | st.integers() | st.floats() | st.none() | st.just([1])


def weighted_by(claims, share, rule, rows):
    models, claims = dict(enumerate([row] for row in rows)), dict(enumerate(claims))
    screening = Screening(ByRule(rule))
    return screen_models(screening, None, models, len(rows), share=share, claims=claims).model[0]


def share_of(weights, b):
    return Fraction(sum(sorted(weights, reverse=True)[:b]), sum(weights))


@given(st.lists(CLAIMS, min_size=1, max_size=30), st.integers(0, 6), SHARES)
def test_no_b_nodes_get_more_than_the_share_whatever_they_claim(claims, b, share):
    weights = capped(claims, b, share).tolist()
    assert min(weights) >= 1
    assert share_of(weights, b) <= max(share + 1e-15, Fraction(b, len(claims)))


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=30), st.integers(0, 6), SHARES)
def test_the_cap_is_as_high_as_the_share_allows(claims, b, share):
    weights = capped(claims, b, share).tolist()
    cap = max(weights)
    assert weights == [min(claim, cap) for claim in claims]
    if cap < max(claims):
        assert share_of([min(claim, cap + 1) for claim in claims], b) > share - 1e-15


@given(st.lists(st.integers(1, 40), min_size=5, max_size=12), SHARES)
def test_a_weight_counts_as_so_many_copies(claims, share):
    rows = np.random.default_rng(claims).normal(size=(len(claims), 4))
    weights = capped(claims, 2, share)
    copies, trim = np.repeat(rows, weights, axis=0), np.sort(weights)[-2:].sum()

    def weighted(rule):
        return weighted_by(claims, share, rule, rows)

    trimmed = np.sort(copies, axis=0)[trim:-trim].mean(axis=0)
    np.testing.assert_allclose(weighted(TrimmedMean(2)), trimmed, atol=1e-12)
    np.testing.assert_allclose(weighted(Median(2)), np.median(copies, axis=0), atol=1e-12)
    geometric = GeometricMedian(2)
    np.testing.assert_allclose(weighted(geometric), geometric.aggregate(copies), atol=1e-9)


@given(st.lists(CLAIMS, min_size=7, max_size=7), SHARES, st.sampled_from([TrimmedMean, Median]))
def test_two_attackers_cannot_leave_the_honest_range(claims, share, kind):
    honest = np.random.default_rng(0).random((5, 20), np.float32)
    rows = np.vstack([np.full((2, 20), 3e38, np.float32), honest])
    found = weighted_by(claims, share, kind(2), rows)
    assert np.all((honest.min(axis=0) <= found) & (found <= honest.max(axis=0)))


def one_round(strategy, values, examples):
    app = client_app(
        lambda _, node, round: {"w": np.full((2, 2), values[node], np.float32)},
        metrics=lambda node: {"num-examples": examples[node]},
    )
    first = record({"w": np.zeros((2, 2), np.float32)})
    return strategy.start(LocalGrid([app] * len(values)), first, 1).arrays["w"].numpy()[0, 0]


@pytest.mark.usefixtures("server")
def test_a_strategy_weights_each_reply_by_its_own_capped_claim():
    values, examples = [1e30, 1, 2, 3, 4], [10**15, 10, 10, 10, 40]
    # The cap is 30, a third of 90. The first three nodes and the attacker are trimmed.
    assert one_round(Screened(FedAvg(), TrimmedMean(1), max_share=0.334), values, examples) == 4
    assert one_round(Screened(FedAvg(), TrimmedMean(1)), values, examples) == 3

    uncapped = Screened(FedAvg(), TrimmedMean(0), max_share=0.4)
    found, flowers = (one_round(each, values[1:], examples[1:]) for each in (uncapped, FedAvg()))
    assert found == pytest.approx(flowers)


@pytest.mark.usefixtures("server")
def test_a_weighted_rule_drops_nan_and_warns_when_the_share_cannot_be_kept(caplog):
    strategy = Screened(FedAvg(), Median(1), max_share=0.1)
    assert one_round(strategy, [np.nan, 1, 2, 9], [1, 1, 1, 100]) == 2
    assert "Used equal weights: 1 of 3 replies" in caplog.text


@pytest.mark.parametrize(
    ("rule", "share", "words"),
    [
        (Krum(1), 0.4, "no weighted form"),
        (NNM(Median(1)), 0.4, "no weighted form"),
        (Median(), 0.4, "Give b"),
        (TrimmedMean(1), 0.5, "below 0.5"),
        (TrimmedMean(1), "0.4", "below 0.5"),
    ],
)
def test_weights_are_refused_where_they_are_not_safe(rule, share, words):
    with pytest.raises(ConfigError, match=words):
        Screened(FedAvg(), rule, max_share=share)
