"""Generated tables with rare spikes and heavy tails, and what scikit-learn scores on them."""

import csv

import numpy as np
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def connections(rng, count):
    """A log of network connections: rates, byte counts, rare flags and counters, five classes."""
    y = rng.choice(5, count, p=[0.53, 0.36, 0.09, 0.015, 0.005])
    kind = 3 * y + rng.choice(3, count, p=[0.7, 0.2, 0.1])
    rates = 1 / (1 + np.exp(-rng.normal(0, 3, (15, 10))[kind] - rng.normal(0, 3, (count, 10))))
    sizes = np.exp(rng.normal(5, 1.5, (15, 4))[kind] + rng.normal(0, 2, (count, 4))).round()
    rare = rng.random((count, 14)) < np.geomspace(2e-4, 1e-2, 14) * np.where(y > 2, 20, 1)[:, None]
    counters = rare * np.where(np.arange(14) % 2, 1, rng.pareto(0.7, (count, 14)).round() + 1)
    return np.c_[rates.round(2), sizes, counters], y


def idle_counters(rng, count, regression=False):
    """Columns that say nothing, and are 0 but for a few spikes."""
    x, y = _plain(rng, count, regression)
    return np.c_[x, np.where(rng.random((count, 12)) < 0.0005, 1000, 0)], y


def glitches(rng, count, regression=False):
    """The very columns that decide the label hold a few wild readings."""
    x, y = _plain(rng, count, regression)
    return np.where(rng.random(x.shape) < 0.001, rng.uniform(1e3, 1e6, x.shape), x), y


def true_tails(rng, count):
    """A regression whose label follows its features all the way into their tails."""
    x = np.c_[np.exp(rng.normal(0, 2, (count, 2))), rng.standard_t(2, (count, 2))]
    return x, x @ [0.1, -0.2, 1, 2] + rng.normal(size=count)


def _plain(rng, count, regression):
    x, noise = rng.normal(size=(count, 6)).round(3), rng.normal(size=count)
    scores = x[:, :3] @ rng.normal(size=(3, 5))
    return x, x[:, :3] @ [1, -2, 0.5] + 0.3 * noise if regression else scores.argmax(1)


def save(path, x, y):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*(f"c{at}" for at in range(x.shape[1])), "label"])
        writer.writerows(np.c_[x, y].tolist())


def reference(x, y, held):
    model = LinearRegression() if y.dtype.kind == "f" else LogisticRegression(max_iter=1000)
    return make_pipeline(StandardScaler(), model).fit(x[~held], y[~held]).score(x[held], y[held])
