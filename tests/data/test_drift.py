"""The test for drift: against SciPy, on data that has not changed, and on some that has."""

import numpy as np
import pytest
from scipy.stats import ks_2samp

from bridge_flower.data.fresh.drift import Drift, Sample, _gaps
from bridge_flower.data.samples import Dataset, Samples


def drawn(rng, count, change=lambda x, y: (x, y), classes=3):
    """A normal feature that tells the class, a heavy-tailed one, a rare flag and a constant."""
    y = rng.choice(3, count, p=[0.6, 0.35, 0.05])
    x = np.c_[rng.normal(2 * y), rng.standard_cauchy(count), rng.random(count) < 0.02, 0 * y]
    x, y = change(x, y)
    samples = Samples(x, y if classes else rng.normal(y, 0.3)[:, None], 1)
    return Sample.of(Dataset(samples, samples, classes), np.ones(count, bool))


def alarms(seed, sizes, change=lambda x, y: (x, y), classes=3):
    rng = np.random.default_rng(seed)
    drift = Drift(drawn(rng, 1000, classes=classes))
    return [drift.add(drawn(rng, size, change, classes)) for size in sizes]


def test_the_statistic_is_scipys_even_with_ties():
    rng = np.random.default_rng(0)
    one, other = rng.normal(size=(70, 5)).round(1), rng.normal(0.3, size=(31, 5)).round(1)
    assert _gaps(one, other) == pytest.approx(ks_2samp(one, other).statistic)


@pytest.mark.parametrize("classes", [3, 0])
def test_the_same_distribution_raises_no_alarm(classes):
    assert not any(alarms(0, [1, 7, 50, 300] * 25, classes=classes))


@pytest.mark.parametrize(
    ("change", "classes", "words"),
    [
        (lambda x, y: (x + np.array([0, 1, 0, 0]), y), 3, "in feature 1"),
        (lambda x, y: (x, np.where(y < 2, 1 - y, y)), 3, "in feature 0 within class"),
        (lambda x, y: (x, np.random.default_rng(0).permutation(y)), 0, "in feature 0 within the"),
    ],
)
def test_a_change_raises_one_alarm_and_is_then_the_usual(change, classes, words):
    [alarm] = filter(None, alarms(0, [50] * 30, change, classes))
    assert alarm.startswith(words)


def test_a_new_class_and_a_new_feature_are_compared_by_their_names():
    x, y = np.zeros((400, 3)), np.arange(400) % 4
    drift = Drift(Sample(x[:, :2], np.array(["a", "b"])[y % 2], ["p", "q"]))
    assert not drift.add(Sample(x + np.array([0, 1, 0]), np.array(["b", "a"])[y % 2], [*"prq"]))
    assert drift.add(Sample(x, np.array([*"abcc"])[y], [*"prq"])) == "in the share of class 'c'"
