"""Rare spikes and heavy tails neither slow the automatic rate nor make a run diverge."""

import json
from pathlib import Path

import heavy_tables as tables
import numpy as np
import pytest
from typer.testing import CliRunner

from bridge_flower import ConfigError, load_model, simulate
from bridge_flower.cli import app
from bridge_flower.data.samples import Samples
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan, plan_without_data
from bridge_flower.tasks.models.least_squares import LeastSquares
from bridge_flower.tasks.models.linear import Linear

SITES, TRAINING, ROWS = 5, 3000, 4000
HELD = np.arange(ROWS) >= TRAINING
KEYS = {"nodes": SITES, "topology": "complete", "b": 1, "byzantine": 0, "rounds": 150}
KEYS |= {"eval_every": 150}
ALGORITHMS = ["robust", "bridge-t", "dgd"]


def sites(x, y, folder="sites", schema=False):
    """Write a file for each site and a test file, and return the keys of a run on them."""
    Path(folder).mkdir()
    files = [f"{folder}/{site}.csv" for site in range(SITES)]
    for site, file in enumerate(files):
        tables.save(Path(file), x[site:TRAINING:SITES], y[site:TRAINING:SITES])
    tables.save(Path(folder, "test.csv"), x[HELD], y[HELD])
    if schema:
        CliRunner().invoke(app, ["schema", *files, "--out", f"{folder}.json"])
    return KEYS | {"dataset": folder} | ({"data_schema": f"{folder}.json"} if schema else {})


def score(keys, algorithm):
    return simulate(**keys, algorithm=algorithm).summary["accuracy"]["min"]


def rate(keys):
    return make_plan(make_config(keys)).config.learning_rate


@pytest.mark.parametrize("schema", [False, True])
def test_a_log_of_connections_is_learnt_about_as_well_as_by_scikit_learn(schema):
    x, y = tables.connections(np.random.default_rng(1), ROWS)
    keys, theirs = sites(x, y, schema=schema), tables.reference(x, y, HELD)
    assert min(score(keys, algorithm) for algorithm in ALGORITHMS) > theirs - 0.025


@pytest.mark.parametrize("schema", [False, True])
@pytest.mark.parametrize("regression", [False, True])
def test_glitches_do_not_hide_what_their_columns_say(schema, regression):
    x, y = tables.glitches(np.random.default_rng(0), ROWS, regression)
    clean = np.where(x > 100, 0, x)
    spiky, plain = sites(x, y, "spiky", schema), sites(clean, y, "plain", schema)
    for algorithm in ALGORITHMS:  # a glitch in a test row spoils that row's prediction
        assert score(spiky, algorithm) > score(plain, algorithm) - (0.1 if regression else 0.03)


@pytest.mark.parametrize("schema", [False, True])
@pytest.mark.parametrize("regression", [False, True])
def test_idle_counters_leave_the_rate_about_as_it_is(schema, regression):
    x, y = tables.idle_counters(np.random.default_rng(0), ROWS, regression)
    assert rate(sites(x, y, "spiky", schema)) > 0.6 * rate(sites(x[:, :6], y, "plain", schema))


@pytest.mark.parametrize("schema", [False, True])
def test_a_tail_that_the_label_follows_is_not_clipped(schema):
    x, y = tables.true_tails(np.random.default_rng(0), ROWS)
    keys, theirs = sites(x, y, schema=schema), tables.reference(x, y, HELD)
    assert rate(keys) > 0.1
    assert min(score(keys, algorithm) for algorithm in ALGORITHMS) > theirs - 0.005


def test_spikes_in_arrays_do_not_slow_the_rate_either():
    x, y = tables.idle_counters(np.random.default_rng(0), ROWS)
    np.savez("spiky.npz", x=x, y=y)
    np.savez("plain.npz", x=x[:, :6], y=y)
    spiky, plain = (KEYS | {"dataset": f"{name}.npz"} for name in ("spiky", "plain"))
    assert score(spiky, "robust") > score(plain, "robust") - 0.03


def test_a_device_does_not_diverge_on_spikes_that_its_schema_never_saw():
    x, y = tables.glitches(np.random.default_rng(0), ROWS, regression=True)
    keys = sites(np.where(x > 100, 0, x), y, schema=True)
    x[:TRAINING:150, 4] = 1e5
    tables.save(Path("later.csv"), x[:600], y[:600])
    shared = plan_without_data(make_config(keys, {"dataset": "digits", "algorithm": "dgd"}))
    plan = DeviceSettings(data="later.csv").own_plan(shared, 0)
    w = plan.initial()
    for round in range(100):
        w = w - plan.config.learning_rate * plan.task.objective(0, round).gradient(w)
    assert w[:3] * y.std() == pytest.approx([1, -2, 0.5], abs=0.25)


def test_a_device_whose_whole_column_would_be_clipped_is_refused():
    x, y = tables.idle_counters(np.random.default_rng(0), ROWS)
    keys = sites(x + 5, y, schema=True)
    tables.save(Path("grams.csv"), (x + 5)[:50] * np.r_[1000, np.ones(17)], y[:50])
    with pytest.raises(ConfigError, match=r"'c0' of .* Check its unit"):
        make_plan(make_config(keys, {"dataset": "grams.csv"}))


def test_a_table_without_outliers_gives_the_model_that_it_always_did():
    x, y = tables.idle_counters(np.random.default_rng(0), ROWS)
    keys = sites(x[:, :6], y) | {"rounds": 10}
    now, before = (simulate(**keys, data_format=version).models[0] for version in (2, 1))
    np.testing.assert_array_equal(now, before)


def test_the_first_formats_neither_clip_nor_damp():
    x, y = tables.glitches(np.random.default_rng(0), ROWS)
    keys = sites(x, y, schema=True)
    schema = json.loads(Path("sites.json").read_text())
    columns = [{k: v for k, v in column.items() if k != "bulk"} for column in schema["columns"]]
    del schema["row_limit"]
    Path("sites.json").write_text(json.dumps(schema | {"format": 1, "columns": columns}))
    for first in keys, keys | {"data_schema": "", "data_format": 1}:
        task = make_plan(make_config(first)).task
        assert (task.data.train.inputs.max() > 20, task.model.row_limit) == (True, np.inf)


@pytest.mark.parametrize("schema", [False, True])
def test_a_loaded_model_clips_as_the_run_did(schema):
    import torch

    x, y = tables.glitches(np.random.default_rng(0), ROWS, regression=True)
    run = simulate(**sites(x, y, schema=schema) | {"rounds": 30})
    model = load_model(run.out, torch.nn.Linear(6, 1), 0)
    errors = model(torch.tensor(x[HELD], dtype=torch.float32)).detach().numpy().ravel() - y[HELD]
    r2 = 1 - np.square(errors).mean() / y[HELD].var()
    assert r2 > 0.8
    assert r2 == pytest.approx(run.summary["accuracy"]["mean"], abs=0.01)


def test_a_column_that_is_taken_as_it_is_keeps_its_spikes():
    keys = sites(*tables.glitches(np.random.default_rng(0), ROWS))
    highest = make_plan(make_config(keys, {"as-is": "C1"})).task.data.train.inputs.max(axis=0)
    assert highest[1] > 20 > 8.1 > np.delete(highest, 1).max()


@pytest.mark.parametrize("kind", ["hinge", "softmax", "squares"])
def test_a_row_over_the_limit_counts_in_inverse_proportion_to_its_squared_length(kind):
    import torch

    rng, rows = np.random.default_rng(0), np.arange(3)
    x = np.float32([[1, 0], [0, 2], [7, 0]])
    y = np.float32(rng.normal(size=(3, 2))) if kind == "squares" else np.array([0, 1, 1])
    samples, w = Samples(x, y, 1), np.float32(rng.normal(size=6) / 9)

    def gradient(limit, rows, w=w):
        shape = (2, 2, limit) if kind == "squares" else (2, 2, kind == "hinge", limit)
        model, total = (LeastSquares if kind == "squares" else Linear)(*shape), 0 * w
        model.add_gradient(w, samples, rows, total, (0, 0))
        return np.asarray(total)

    expected = np.array([1, 1, 10 / 50]) @ [gradient(np.inf, rows[[row]]) for row in rows] / 3
    assert gradient(10.0, rows) == pytest.approx(expected, abs=1e-6)
    assert gradient(10.0, rows, torch.tensor(w)) == pytest.approx(expected, abs=1e-6)
    if kind != "squares":
        swept = Linear(2, 2, kind == "hinge", 10.0).sweep(w, w, 1e-4, 0, samples, rows)
        assert (w - swept) / 1e-4 == pytest.approx(expected, rel=0.02, abs=1e-3)
