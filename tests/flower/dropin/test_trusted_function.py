"""`trusted=function`, for `Screened` and in the simulation of an app."""

import random
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from federation import LocalGrid, arrays, client_app, record
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg as OlderFedAvg
from flwr.serverapp.strategy import FedAvg
from small_apps import run, small_app, under_flower
from users_apps import LEGACY, changed

from bridge_flower import ConfigError, Screened, ScreenedFedAvg, legacy
from bridge_flower.rules import Median, Robust

pytestmark = pytest.mark.usefixtures("server")

NODES, ROUNDS, SIZE = 9, 25, 40
FIRST = {"w": np.zeros(SIZE), "tied": np.zeros(SIZE), "count": np.array(3)}
TARGETS = 1 + np.random.default_rng(0).normal(size=(NODES, SIZE))
"""The honest nodes' optima. Two attackers are no farther out, but both lower every weight."""
TARGETS[:2] -= 0.7


def train(own, node, round):
    w = (own["w"] + TARGETS[node]) / 2
    return {"w": w, "tied": w + (node == 0) / 100, "count": own["count"]}


def distance(w):
    return float(np.mean((w - TARGETS[2:].mean(axis=0)) ** 2))


def loss(model):
    return distance(model["w"].numpy())


def trained(trusted, rounds=ROUNDS):
    strategy = ScreenedFedAvg(rule=Robust(2), trusted=trusted, fraction_evaluate=0)
    result = strategy.start(LocalGrid([client_app(train)] * NODES), record(FIRST), rounds)
    return arrays(result.arrays)["w"]


def test_it_discounts_those_who_raise_the_loss():
    helped, alone = trained(loss), trained(None)
    lowered = [np.mean(TARGETS[2:].mean(axis=0) - w) for w in (helped, alone)]
    assert abs(lowered[0]) < lowered[1] / 2
    assert distance(helped) < distance(alone)


@pytest.mark.parametrize(
    "function",
    [
        lambda model: torch.tensor(loss(model), dtype=torch.float64, requires_grad=True),
        lambda model, scale=1: (scale * loss(model), {"accuracy": 0}),
        lambda server_round, model: MetricRecord({"accuracy": 0.5, "eval_loss": loss(model)}),
        partial(lambda model, context: context(model), context=loss),
    ],
)
def test_each_form_of_function_gives_the_same_model(function):
    np.testing.assert_array_equal(trained(function, 4), trained(loss, 4))


def test_the_older_api_passes_a_list_that_the_function_may_change():
    def evaluate_fn(server_round, values, config):
        found = distance(values[0])
        values[0][:] = np.nan
        return found, {}

    def stepped(strategy):
        model = FIRST
        for round in range(1, 5):
            sent = (list(train(model, node, round).values()) for node in range(NODES))
            replies = (FitRes(Status(Code.OK, ""), ndarrays_to_parameters(s), 1, {}) for s in sent)
            results = [(GridClientProxy(node, None, 1), res) for node, res in enumerate(replies)]
            values = parameters_to_ndarrays(strategy.aggregate_fit(round, results, [])[0])
            model = dict(zip(FIRST, values, strict=True))
        return model["w"]

    for strategy in (
        legacy.Screened(OlderFedAvg(), Robust(2), trusted=evaluate_fn),
        legacy.ScreenedFedAvg(rule=Robust(2), trusted=evaluate_fn),
    ):
        np.testing.assert_allclose(stepped(strategy), trained(loss, 4), atol=1e-3)
    assert not np.allclose(trained(None, 4), trained(loss, 4), atol=1e-3)


def test_the_function_gets_whole_models_and_leaves_the_generators_alone():
    models, draws = [], []

    def drawn():
        return random.random(), np.random.random(), torch.rand(1).item()

    def noisy(server_round, model):
        models.append(arrays(model))
        draws.append((server_round, drawn()))
        return loss(model)

    def after(trusted):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        trained(trusted, 3)
        return drawn()

    assert after(noisy) == after(None)
    assert len(models) == 1 + 2 * (NODES + 1) + SIZE  # it looks once for classes that are lacking
    assert len(set(draws)) == len({values for _, values in draws}) == 3
    for model in models:
        np.testing.assert_equal(model, {"w": model["w"], "tied": model["w"], "count": 3})


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (0.5, "trusted must be a function"),
        (lambda a, b, c, d: 0, "needs 4 arguments"),
        (lambda model, context: 0, "Only a simulation gives trusted its context"),
        (lambda model: model["fc"], r"failed at test_trusted_function.py:\d+ \(KeyError"),
        (lambda round, model: None, "returned None. In every round it must return a number"),
        (lambda round, model: MetricRecord({"accuracy": 1.0}), "with 'loss' in the name"),
        (lambda model: "0.5", "returned '0.5'"),
        (lambda model: np.ones(2), "returned array"),
        (lambda model: np.nan, "gave the loss nan"),
    ],
)
def test_a_faulty_function_is_named_before_any_node_trains(function, words):
    grid = LocalGrid([client_app(train)] * NODES)
    with pytest.raises(ConfigError, match=words):
        Screened(FedAvg(), Robust(2), trusted=function).start(grid, record(FIRST))
    assert not grid.sent


def test_a_rule_that_would_ignore_it_is_refused():
    with pytest.raises(ConfigError, match=r"Median\(b=2\) has no use for trusted"):
        Screened(FedAvg(), Median(2), trusted=loss)


def test_an_update_on_which_the_function_fails_does_not_stop_the_run(caplog):
    def fragile(model):
        assert model["w"].numpy()[0] < 1.2
        return 0.0

    app = client_app(lambda own, node, round: {"w": TARGETS[node] * (np.arange(SIZE) > 0) + 1})
    spike = client_app(lambda own, node, round: {"w": np.eye(SIZE)[0] * 20 * (round > 1)})
    strategy = Screened(FedAvg(), Robust(2), trusted=fragile)
    result = strategy.start(LocalGrid([spike, *[app] * 8]), record({"w": np.zeros(SIZE)}), 2)
    assert arrays(result.arrays)["w"][0] < 2
    assert "A model has no trusted loss" in caplog.text


@pytest.mark.parametrize("trusted", [None, lambda model: 0.0])
def test_a_round_on_a_large_model_allocates_its_reply_and_the_two_that_it_remembers(trusted):
    rng, grid = np.random.default_rng(0), LocalGrid([None] * 40)

    def large():
        return record({str(layer): rng.random((64, 512), np.float32) for layer in range(16)})

    strategy = Screened(FedAvg(fraction_train=0.25), Robust(5), trusted=trusted)
    model, peaks = large(), []
    contents = [RecordDict({"arrays": large()}) for _ in range(11)]
    for number in 1, 2, 1, 2:  # the first two load the kernels
        strategy._forget() if number == 1 else None
        asked = strategy.configure_train(number, model, ConfigRecord(), grid)
        replies = [Message(c, reply_to=m) for c, m in zip(contents, asked, strict=False)]
        tracemalloc.start()
        model, _ = strategy.aggregate_train(number, replies)
        peaks.append(tracemalloc.get_traced_memory()[1] / model.count_bytes())
        tracemalloc.stop()
    assert 1 < max(peaks[2:]) <= 3 + 2 / 16  # two arrays are on their way into the reply


# Simulations

APP = """
import random

TARGETS = 2 + np.random.default_rng(0).normal(size=(7, 3)) / 4
TARGETS[0] -= 0.5

def first(grid):
    return packed(w=np.zeros(3), tied=np.zeros(3), count=0)

def train(message, node, state):
    w, count = (read(message) + TARGETS[node]) / 2, read(message, key="count") + 1
    return {"arrays": packed(w=w, tied=w + (node == 0) / 100, count=count), "metrics": counted()}

def loss(server_round, model):
    w, tied, count = model.to_numpy_ndarrays()
    return {"loss": np.sum((w + tied - 4 - count / 50 - random.random() / 10) ** 2)}

def own_loss(model, context):
    open("asked", "a").write(f"{context.node_config.get('partition-id')} ")
    return np.sum((model["w"].numpy() - 2) ** 2)

def flat(model):
    return 0 * np.random.random()
"""
SCREENED = """
from bridge_flower import Screened, rules
Strategy = lambda: Screened(strategies.FedAvg(), rules.Robust(1), trusted=loss)
"""


@pytest.mark.parametrize("name", ["small:loss", "small-app/small.py:loss"])
def test_a_simulated_server_gives_the_bits_of_screened(name):
    found, plain = (
        run(small_app(APP), topology="server", trusted=each).models["server"] for each in (name, 0)
    )
    np.testing.assert_array_equal(found[:3], under_flower(small_app(APP, SCREENED))["w"])
    assert not np.allclose(found, plain, atol=1e-4)


def test_an_attackers_trials_see_the_function_as_screened_has_it():
    keys = {"topology": "server", "trusted": "small:loss", "byzantine": 1, "attack": "adaptive"}
    assert run(small_app(APP), **keys).summary["accuracy"]["mean"] > 0.85


@pytest.mark.parametrize("topology", ["server", "complete"])
def test_it_gets_its_context_and_changes_no_random_stream(topology, tmp_path):
    noisy = "closer = lambda w, node: w / 2 + 1 + np.random.normal(size=3) / 10"
    app = small_app(APP[APP.index("def own_loss") :], noisy)
    plain, flat, own = (
        run(app, topology=topology, trusted=name).models
        for name in (0, "small:flat", "small:own_loss")
    )
    np.testing.assert_equal(flat, plain)
    assert not np.array_equal([*own.values()], [*plain.values()])
    expected = {"None"} if topology == "server" else set("0123456")
    assert set((tmp_path / "asked").read_text().split()) == expected


def test_an_older_app_gets_lists_and_the_run_config():
    app = changed(LEGACY)
    (app / "irises/judge.py").write_text(
        "def loss(values, context):\n"
        "    assert isinstance(values, list) and context.run_config\n"
        "    return sum((each**2).sum() for each in values)\n"
    )
    summary = run(app, topology="server", trusted="irises.judge:loss", rounds=2).summary
    assert summary["status"] == "completed"
    with pytest.raises(ConfigError, match="Cannot load trusted function"):
        run(app, topology="server", trusted="irises.judge:lose")
