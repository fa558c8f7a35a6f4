"""Whole runs in this process, and the files that they leave."""

import csv
import json
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from safetensors.numpy import load_file

from bridge_flower import ConfigError, simulate
from bridge_flower.data.datasets import load_dataset
from bridge_flower.runtime.config.keys import DEMO, FIELDS, make_config
from bridge_flower.runtime.config.reading import read_keys
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.simulate import run_in_process

SMALL = {"nodes": 8, "topology": "complete", "byzantine": 1, "b": 1, "rounds": 5}

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def small(**keys):
    return simulate(**SMALL | keys)


def accuracy(**keys):
    return simulate(**DEMO | keys).summary["accuracy"]["mean"]


def metrics(result):
    with (result.out / "metrics.csv").open() as file:
        return [{key: float(text) for key, text in row.items()} for row in csv.DictReader(file)]


def bits(models):
    return {str(name): w.tobytes() for name, w in models.items()}


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    return simulate(**DEMO, out=tmp_path_factory.mktemp("default"))


def test_the_demos_run_learns_in_spite_of_two_attackers(default):
    assert default.summary["status"] == "completed"
    assert default.summary["accuracy"]["mean"] >= 0.90
    assert len(default.summary["byzantine"]) == 2
    assert sorted([*default.models, *default.summary["byzantine"]]) == list(range(50))


@pytest.mark.filterwarnings("ignore:The loss rose")
def test_dgd_fails_under_the_same_attack_and_learns_without_it():
    assert accuracy(algorithm="dgd") < 0.75
    assert accuracy(algorithm="dgd", attack="none") >= 0.90


@pytest.mark.parametrize(
    ("algorithm", "least"), [("bridge-m", 0.88), ("bridge-k", 0.80), ("bridge-b", 0.90)]
)
def test_the_other_rules_withstand_it_too(algorithm, least):
    assert accuracy(algorithm=algorithm) >= least


def test_learning_alone_is_worse_and_pooling_the_data_is_as_good():
    assert 0.6 < accuracy(algorithm="local") < 0.8
    assert accuracy(algorithm="centralized") >= 0.90


def test_centralized_pools_the_data_of_the_honest_nodes_alone():
    keys = {"nodes": 10, "partition": "one-class", "byzantine": "0,4"}
    plan = make_plan(make_config(keys, {"algorithm": "centralized"}))
    shards = make_plan(make_config(keys, {"algorithm": "local"})).task.shards
    [node] = plan.nodes
    honest = np.concatenate(shards[1:4] + shards[5:])
    assert node not in (0, 4)
    assert sorted(plan.task.shards[node]) == sorted(honest)


@pytest.mark.parametrize(("model", "least"), [("softmax", 0.88), ("mlp", 0.88), ("cnn", 0.75)])
def test_the_other_models_learn_at_their_default_rates(model, least):
    assert accuracy(**SMALL | {"model": model, "rounds": 100}) > least


def test_bridge_t_learns_mnist(mnist_dir):
    assert accuracy(dataset="mnist", data_dir=mnist_dir, b=4, byzantine=4, eval_every=100) > 0.85


@pytest.mark.parametrize("keys", [{}, {"model": "cnn", "attack": "alie"}], ids=["linear", "cnn"])
def test_a_seed_decides_every_bit(keys):
    first, again, other = (small(seed=seed, **keys) for seed in (1, 1, 2))
    assert bits(first.models) == bits(again.models) != bits(other.models)
    assert metrics(first) == metrics(again)


def test_evaluating_more_often_does_not_change_the_run():
    often, seldom = small(eval_every=1), small(eval_every=3, eval_samples=10)
    assert [row["round"] for row in metrics(seldom)] == [0, 3, 5]
    assert bits(often.models) == bits(seldom.models)
    assert metrics(often)[-1] == metrics(seldom)[-1]


@pytest.mark.usefixtures("plots")
@pytest.mark.parametrize("keys", [{}, {"topology": "server"}])
def test_a_run_draws_its_curves(keys):
    assert (small(**keys).out / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_files_hold_what_was_returned(default):
    assert json.loads((default.out / "summary.json").read_text()) == default.summary
    assert default.summary["format"] == 1
    assert bits(load_file(default.out / "models.safetensors")) == bits(default.models)


def test_the_metrics_describe_the_saved_models(default):
    test, ws = load_dataset("digits").test, np.array(list(default.models.values()), float)
    scores = test.inputs.reshape(-1, 64) / 16 @ ws[:, :640].reshape(-1, 10, 64).mT
    scores += ws[:, None, 640:]
    accuracies = (scores.argmax(axis=2) == test.labels).mean(axis=1)
    hinges = np.maximum(0, 1 - (2 * np.eye(10)[test.labels] - 1) * scores)
    expected = {
        "round": 100,
        "loss": np.square(hinges).sum(axis=2).mean(),
        "accuracy": accuracies.mean(),
        "accuracy_min": accuracies.min(),
        "consensus_distance": np.sqrt(ws.var(axis=0).sum()),
    }
    last = metrics(default)[-1]
    assert {key: last[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert default.summary["accuracy"] == {"mean": last["accuracy"], "min": last["accuracy_min"]}


def test_messages_are_counted_over_the_honest_nodes():
    result = small(attack="malformed")
    expected = {"bytes_sent": 5 * 7 * 7 * 650 * 4, "dropped": 5 * 7, "missing": 0}
    assert expected.items() <= result.summary.items()
    assert expected.items() <= metrics(result)[-1].items()


@pytest.mark.parametrize(
    "keys",
    [
        {"attack": "alie", "seed": 3, "partition": "dirichlet"},
        {"topology": nx.complete_graph("hgfedcba"), "byzantine": ["c"]},
        {"topology": nx.complete_graph(["7", "5", "3", "1", "8", "6", "4", "2"])},
        {"topology": nx.grid_2d_graph(2, 4, periodic=True), "algorithm": "bridge-m"},
        {"topology": nx.DiGraph((i, (i + k) % 8) for i in range(8) for k in (1, 2, 3))},
    ],
    ids=["family", "strings", "digits as strings", "tuples", "directed"],
)
def test_the_saved_config_is_complete_and_repeats_the_run(keys):
    first = small(out="first", **keys)
    saved = read_keys(first.out / "config.toml")
    assert saved.keys() == FIELDS.keys()
    unsettled = {key for key, value in saved.items() if value == "auto"}
    by_the_data = {"problem", "header", "trigger", "target", "source"}
    assert unsettled <= {"schedule", "consensus-steps", *by_the_data}
    assert bits(simulate(**saved).models) == bits(first.models)


def test_a_graph_of_ones_own_keeps_its_names():
    graph = nx.complete_graph(["oslo", "lima", "pune", "kyiv", "cork"])
    result = simulate(topology=graph, byzantine=["pune"], b=1, rounds=5)
    assert list(result.models) == ["oslo", "lima", "kyiv", "cork"]
    assert result.summary["byzantine"] == ["pune"]


def test_each_run_gets_a_new_folder_under_runs():
    outs = {small().out for _ in range(2)}
    assert len(outs) == 2
    assert outs == set(Path("runs").absolute().iterdir())


def test_earlier_results_are_never_overwritten():
    out = small(out="results").out
    before = {path: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(ConfigError, match="never overwritten"):
        small(out="results", seed=1)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_an_out_that_cannot_be_made_is_named():
    Path("file").touch()
    with pytest.raises(ConfigError, match=r"Cannot write results to .*file/results"):
        small(out="file/results")


@pytest.mark.parametrize("keys", [{"b": 9}, {"rounds": -1}, {"hosts": 2}], ids=str)
def test_a_refused_run_leaves_nothing_behind(keys):
    with pytest.raises(ConfigError):
        small(**keys)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("rate", [5.0, 1e30])
def test_divergence_stops_the_run_and_names_the_learning_rate(rate):
    with pytest.warns(UserWarning, match="diverged by round") as caught:
        result = small(learning_rate=rate, rounds=100)
    assert f"learning-rate, which is {rate}" in str(caught[-1].message)
    assert result.summary["status"] == "diverged"
    assert result.summary["rounds"] < 100


def test_more_faulty_nodes_than_b_run_with_a_warning():
    with pytest.warns(UserWarning, match="2 nodes are faulty, but b=1"):
        result = small(byzantine=2, attack="silent")
    assert result.summary["status"] == "completed"
    assert "b=1" in result.summary["warnings"][0]


def test_steps_without_screening_are_counted_and_warned_of():
    with pytest.warns(UserWarning, match="In 15 steps a node heard from too few"):
        result = small(nodes=4, attack="silent")
    assert result.summary["unscreened"] == 15


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt, "interrupted"), (RuntimeError, "failed")]
)
def test_a_run_that_is_cut_short_says_so_in_its_summary(error, status):
    def watch(row):
        raise error

    plan = make_plan(make_config(SMALL, {"out": "results"}))
    with pytest.raises(error):
        run_in_process(plan, watch)
    assert json.loads(Path("results/summary.json").read_text())["status"] == status
