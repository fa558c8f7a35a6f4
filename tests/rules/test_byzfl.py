"""The rules and attacks that ByzFL also has, against its code. It is a `dev` dependency."""

import inspect

import byzfl
import networkx as nx
import numpy as np
import pytest
from hosts import make_host, method, packets

from bridge_flower import rules
from bridge_flower.attacks import find_attack
from bridge_flower.attacks.adversary import Adversary

SIZES = [(3, 1), (7, 2), (8, 2), (12, 3), (20, 2), (9, 0)]


def cases(least=lambda b: 1):
    """Yield rows and b: with no attack, with b equal rows that are near, and with b far ones."""
    rng = np.random.default_rng(0)
    for count, b in SIZES:
        for shift in (None, 1.5, 50) if count >= least(b) else ():
            rows = 2 + rng.standard_normal((count, 11))
            if shift:
                rows[count - b :] = 2 + shift * rng.standard_normal((1 if shift < 2 else b, 11))
            yield rows, b


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9)


def chain(*steps):
    def apply(rows):
        for step in steps:
            rows = step(rows.copy())  # its ARC writes to its input
        return rows

    return apply


def about(centre, theirs, rows):
    """Apply a rule that measures from zero to the differences from a centre."""
    return centre + theirs(rows - centre)


SAME = {
    "trimmed mean": (rules.TrimmedMean, byzfl.TrMean),
    "median": (rules.Median, lambda f: byzfl.Median()),
    "mean around median": (rules.MeanAroundMedian, byzfl.Meamed),
    "nnm": (
        lambda b: rules.NNM(rules.TrimmedMean(b)),
        lambda f: chain(byzfl.NNM(f), byzfl.TrMean(f)),
    ),
    "arc": (
        lambda b: rules.ARC(rules.TrimmedMean(b), from_zero=True),
        lambda f: chain(byzfl.ARC(f), byzfl.TrMean(f)),
    ),
    "arc+nnm": (
        lambda b: rules.ARC(rules.NNM(rules.Median(b)), from_zero=True),
        lambda f: chain(byzfl.ARC(f), byzfl.NNM(f), byzfl.Median()),
    ),
}


@pytest.mark.parametrize(("ours", "theirs"), SAME.values(), ids=list(SAME))
def test_a_servers_rule_is_the_same(ours, theirs):
    for rows, b in cases():
        close(ours(b).aggregate(rows), theirs(b)(rows))


@pytest.mark.parametrize("name", ["median", "mean around median"])
def test_a_node_counts_its_own_vector_as_one_more(name):
    ours, theirs = SAME[name]
    for rows, b in cases():
        close(ours(b)(rows[0], rows[1:]), theirs(b)(rows))


def test_nna_is_monna():
    for rows, b in cases():
        close(rules.NNA(b)(rows[0], rows[1:]), byzfl.MoNNA(b, idx=0)(rows))


def test_krum_scores_one_neighbour_fewer():
    """Its paper sums over the n − f − 2 nearest, and ByzFL over the n − f − 1 nearest."""
    differences = 0
    for rows, b in cases(lambda b: 2 * b + 3):
        close(ours := rules.Krum(b).aggregate(rows), byzfl.Krum(b + 1)(rows))
        differences += not np.array_equal(ours, byzfl.Krum(b)(rows))
    assert differences


def test_multi_krum_scores_one_neighbour_fewer():
    """With f = b + 1 ByzFL has our scores, and averages all that we do but one."""
    for rows, b in cases(lambda b: 2 * b + 3):
        count = len(rows) - b
        ours, theirs = rules.MultiKrum(b).aggregate(rows), byzfl.MultiKrum(b + 1)(rows)
        assert abs(rows - (count * ours - (count - 1) * theirs)).max(axis=1).min() < 1e-9


def test_the_geometric_median_starts_from_the_median_and_not_from_zero():
    for rows, b in cases():
        ours = rules.GeometricMedian(b, iterations=3, smoothing=0.1).aggregate(rows)
        close(ours, about(np.median(rows, axis=0), byzfl.GeometricMedian(nu=0.1, T=3), rows))


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_centered_clipping_starts_from_the_nodes_own_vector():
    for rows, b in cases():
        ours = rules.CenteredClipping(b, radius=2.0, iterations=3)(rows[0], rows[1:])
        close(ours, about(rows[0], byzfl.CenteredClipping(L=3, tau=2.0), rows))


def test_arc_measures_from_the_nodes_own_vector_or_from_the_median():
    for rows, b in cases():
        ours, theirs = rules.ARC(rules.Median(b)), chain(byzfl.ARC(b), byzfl.Median())
        close(ours(rows[0], rows[1:]), about(rows[0], theirs, rows))
        close(ours.aggregate(rows), about(np.median(rows, axis=0), theirs, rows))


def test_bucketing_is_the_same_given_the_same_shuffle(monkeypatch):
    monkeypatch.setattr(np.random, "permutation", lambda x: np.random.default_rng(5).permutation(x))
    for rows, _ in cases():
        ours = rules.Bucketing(rules.Median(), size=3, seed=5).aggregate(rows)
        close(ours, chain(byzfl.Bucketing(3), byzfl.Median())(rows))


def test_caf_is_the_same_given_exact_eigenvectors_and_no_vectors_of_weight_zero(monkeypatch):
    """ByzFL takes one power step from a random vector, and its max τ counts removed vectors."""

    def eigenvector(dimension):
        theirs = inspect.currentframe().f_back.f_locals
        weights, offsets = theirs["c"], theirs["diffs"]
        offsets[weights < 1e-12] = 0
        return np.linalg.eigh(offsets.T * weights @ offsets)[1][:, -1]

    monkeypatch.setattr(np.random, "randn", eigenvector)
    for rows, b in cases():
        if b:  # with f = 0 it returns None
            close(rules.CAF(b).aggregate(rows), byzfl.CAF(b)(rows))


def test_caf_is_as_near_to_the_honest_mean_as_byzfls_unchanged(monkeypatch):
    rng, errors = np.random.default_rng(0), []
    monkeypatch.setattr(np.random, "randn", rng.standard_normal)
    for _ in range(20):
        rows = rng.standard_normal((15, 50))
        rows[12:] = 5 * rng.standard_normal(50)
        results = [rules.CAF(3).aggregate(rows), byzfl.CAF(3)(rows), rows.mean(axis=0)]
        errors.append(np.linalg.norm(results - rows[:12].mean(axis=0), axis=1))
    ours, theirs, undefended = np.mean(errors, axis=0)
    assert ours <= theirs < undefended / 2


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        # A model is a gradient with the other sign, and ByzFL's variance of 5 divides by 4.
        ("alie", lambda rows: -byzfl.ALittleIsEnough(1.5 * (4 / 5) ** 0.5)(-rows)),
        ("ipm", byzfl.InnerProductManipulation(0.1)),
        ("sign-flip", byzfl.SignFlipping()),
    ],
)
def test_an_attack_is_the_same_but_for_its_conventions(name, theirs):
    own, *honest = np.random.default_rng(0).standard_normal((6, 11))
    adversary = Adversary([6], [find_attack(name)])
    host = make_host(method("dgd"), nx.complete_graph(7), [own], adversary=adversary)
    _, inbox, _ = next(host.channel.deliver(host, packets(honest)))
    close(inbox.vectors()[-1], theirs(np.array(honest)))
