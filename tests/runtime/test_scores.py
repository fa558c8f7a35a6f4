"""Balanced accuracy, macro F1 and AUC: as scikit-learn has them, however a run is made."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from federation import LocalGrid
from short_runs import real_grid, under_flower
from sklearn import metrics
from sweeping import swept

from bridge_flower import simulate
from bridge_flower.cli.display import summarise
from bridge_flower.data.samples import Dataset, Samples
from bridge_flower.flower.app import client_app
from bridge_flower.lab.report.sections import sections_of
from bridge_flower.lab.report.study import read_study
from bridge_flower.lab.sweep.folder import SweepFolder, write_table
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.runtime.results.reported_metrics import clipped_spreads
from bridge_flower.runtime.results.scores import means_in
from bridge_flower.tasks.models.linear import Linear
from bridge_flower.tasks.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

KEYS = {"dataset": "rare.npz", "nodes": 4, "topology": "complete", "b": 1, "byzantine": 0}
KEYS |= {"algorithm": "bridge-t", "rounds": 6, "learning-rate": 0.05}


def write_rare(signal):
    """Write samples of which 3% are positive, and lie so far from the others."""
    y = (np.arange(2000) % 100 < 3).astype(int)
    x = np.random.default_rng(0).normal(size=(2000, 3)).astype(np.float32) + signal * y[:, None]
    np.savez("rare.npz", x=x[:1000], y=y[:1000], x_test=x[1000:], y_test=y[1000:])
    return x[1000:], y[1000:]


def by_sklearn(w, x, y, classes=2):
    outputs = x @ w[:-classes].reshape(classes, -1).T + w[-classes:]
    guesses, others = outputs.argmax(axis=1), y != np.bincount(y).argmax()
    found = {
        "balanced_accuracy": metrics.balanced_accuracy_score(y, guesses),
        "macro_f1": metrics.f1_score(y, guesses, average="macro"),
        "worst_recall": metrics.recall_score(y, guesses, labels=np.unique(y), average=None).min(),
    }
    if classes == 2 and others.any():
        found["auc"] = metrics.roc_auc_score(y, outputs[:, 1] - outputs[:, 0])
    if 0 < others.mean() <= 0.4:
        found["minority_recall"] = metrics.accuracy_score(y[others], guesses[others])
    return found


def assert_as_sklearn(summary, models, x, y):
    nodes = [by_sklearn(w, x, y) for w in models.values()]
    assert summary["scores"].keys() == nodes[0].keys()
    for name, found in summary["scores"].items():
        values = [node[name] for node in nodes]
        expected = {"mean": np.mean(values), "min": min(values), "max": max(values)}
        assert found == pytest.approx(expected), name


def task_of(x, y, classes):
    samples = Samples(x.astype(np.float32), y, 1)
    return Trainer(Dataset(samples, samples, classes), Linear(3, classes, True), [], 0, 0, 0)


@pytest.mark.parametrize(
    "shares", [[0.97, 0.03], [0.1, 0.9], [0.5, 0.5], [1, 0], [0.7, 0.2, 0, 0.1], [0.2] * 5]
)
def test_each_models_scores_are_those_of_scikit_learn(shares):
    rng, classes = np.random.default_rng(1), len(shares)
    # Small whole numbers make many ties. There are several batches, and several groups of models.
    x, y = rng.integers(-2, 3, (700, 3)), rng.choice(classes, 700, p=shares)
    ws = rng.integers(-2, 3, (70, 4 * classes)).astype(np.float32)
    ws[0] = 0
    *_, found = task_of(x, y, classes).evaluate(list(ws), named=True)
    assert len(found) == len(ws)
    for at in (0, 1, 2, 63, 64, 69):
        assert found[at] == pytest.approx(by_sklearn(ws[at], x, y, classes))


def test_a_model_that_is_not_finite_gets_nothing_right():
    task = task_of(np.ones((4, 3)), np.array([0, 0, 0, 1]), 2)
    [found] = task.evaluate([np.full(8, np.nan, np.float32)], named=True)[2]
    assert np.isnan(found.pop("auc"))
    assert found == {"balanced_accuracy": 0, "macro_f1": 0, "minority_recall": 0, "worst_recall": 0}


def test_with_three_percent_positives_a_useless_model_is_exposed(capsys):
    x, y = write_rare(signal=0)
    result = simulate(**KEYS | {"rounds": 40})
    assert_as_sklearn(result.summary, result.models, x, y)
    summarise(make_plan(make_config(KEYS)), result.summary, result.out)
    shown = capsys.readouterr()
    assert "Accuracy   97.0% mean" in shown.out
    assert "Scores     balanced accuracy 50.0%, macro F1 49.2%, AUC " in shown.out
    assert "97.0% comes almost entirely from predicting the most common class" in shown.err


def test_a_model_that_finds_the_positives_gets_no_warning():
    write_rare(signal=5)
    summary = simulate(**KEYS | {"rounds": 40}).summary
    assert summary["scores"]["balanced_accuracy"]["min"] > 0.8
    assert summary["warnings"] == []


@pytest.mark.usefixtures("server")
def test_hosts_and_devices_give_the_same_scores():
    x, y = write_rare(signal=1)
    keys = KEYS | {"rounds": 3, "round-grace": 60}
    models = under_flower(LocalGrid([client_app.app] * 2), "hosts", **keys)
    assert_as_sklearn(RunFolder(Path("hosts")).summary(), models, x, y)

    models = under_flower(real_grid(client_app.app, 4), "server", **keys)
    for node, w in models.items():
        [folder] = Path("runs").glob(f"*-node-{node}")
        assert_as_sklearn(RunFolder(folder).summary(), {node: w}, x, y)
    aucs = sorted(by_sklearn(w, x, y)["auc"] for w in models.values())
    found = RunFolder(Path("server")).summary()["scores"]["auc"]
    assert found == pytest.approx({"mean": np.mean(aucs[1:3]), "min": aucs[1], "max": aucs[2]})


@pytest.mark.parametrize("lie", [-1e308, 1e308, np.nan, np.inf, None])
def test_a_byzantine_device_cannot_skew_or_add_a_score(lie):
    honest = [{"f1": 0.5, "auc": 0.7}, {"f1": 0.6}, {"f1": 0.7}]
    found = clipped_spreads([*honest, dict.fromkeys(["f1", "auc", "made up"], lie)], b=1)
    assert list(found) == ["f1"]
    assert all(0.5 <= value <= 0.7 for value in found["f1"].values())


def test_a_run_that_was_stopped_after_its_last_checkpoint_still_gets_its_scores(monkeypatch):
    x, y = write_rare(signal=1)
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write_models", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            simulate(**KEYS, checkpoint_every=6, out="cut")
    result = simulate(resume="cut")
    assert_as_sklearn(result.summary, result.models, x, y)


def test_sweeps_and_reports_show_the_scores():
    write_rare(signal=1)
    keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in KEYS.items())
    folder = swept(f"{keys}baselines = false\n[grid]\nseed = [0, 1]\n")
    means = [means_in(simulate(**KEYS, seed=seed).summary) for seed in (0, 1)]
    study = read_study(folder)
    [table] = [t for t in sections_of(study)[0].tables if "Test AUC (%)" in t.header]
    aucs = [100 * scores["auc"] for scores in means]
    shown = table.rows[0][table.header.index("Test AUC (%)")]
    assert shown == f"{np.mean(aucs):.1f} ± {np.std(aucs, ddof=1):.1f}"

    title, cells = SweepFolder(folder).listing()
    summaries = {cell.run: SweepFolder(folder).of(cell).summary() for cell in cells}
    write_table(SweepFolder(folder), title, cells, summaries)
    with (folder / "results.csv").open() as file:
        for row, scores in zip(csv.DictReader(file), means, strict=True):
            assert {name: float(row[f"score_{name}"]) for name in scores} == scores
