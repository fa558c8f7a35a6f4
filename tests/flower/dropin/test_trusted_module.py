"""`Trusted(module, samples)`, which screens and repairs in a user's own app."""

import random
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from federation import LocalGrid, ThreadedGrid, arrays, client_app, record
from flwr.app import ArrayRecord
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp.strategy import FedAdam, FedAvg
from processes import free_ports
from repairs import accuracy_and_success, halving_fixture, marked, network, tensors  # noqa: F401
from small_apps import STAR, run, small_app
from torch.nn.functional import cross_entropy

from bridge_flower import (
    Bridge,
    ConfigError,
    Screened,
    ScreenedFedAvg,
    Trusted,
    bridge_mod,
    legacy,
    load_model,
)
from bridge_flower.rules import Robust

pytestmark = pytest.mark.usefixtures("server")

SAMPLES, FIRST = tensors(slice(300)), arrays(ArrayRecord(network().state_dict()))


def holding(model):
    (module := network()).load_state_dict({key: torch.tensor(a) for key, a in model.items()})
    return module


def drift(own, node, round):
    return {key: values * np.float32(1 + node / 100) for key, values in own.items()}


def started(strategy, train=drift, mods=(), rounds=2, **options):
    grid = LocalGrid([client_app(train, mods)] * 5)
    return strategy.start(grid, record(FIRST), rounds, **options)


def assert_halved(found, trained):
    for ours, theirs in zip(found.values(), trained.values(), strict=True):
        np.testing.assert_allclose(ours, theirs / 2, rtol=1e-5)


def test_a_backdoor_that_gets_past_screened_is_gone_from_its_result():
    def train(own, node, round):
        module, (x, y) = holding(own), tensors(slice(300 + node, None, 5))
        if node < 3:
            x[::4], y[::4] = torch.tensor(marked(16 * x[::4].numpy())) / 16, 0
        optimiser = torch.optim.SGD(module.parameters(), 0.5)
        for _ in range(12):
            optimiser.zero_grad()
            cross_entropy(module(x), y).backward()
            optimiser.step()
        return {key: values.numpy() for key, values in module.state_dict().items()}

    def figures(model):
        module = holding(arrays(model))
        return accuracy_and_success(lambda x: module(torch.tensor(x) / 16).argmax(1).numpy())

    random.seed(0)
    kept, result = (
        started(ScreenedFedAvg(rule=Robust(1), trusted=trusted), train, rounds=12)
        for trusted in (Trusted(network(), SAMPLES, repair=False), Trusted(network(), SAMPLES))
    )
    before, after = figures(kept.arrays), figures(result.arrays)
    assert before[1] > 0.8
    assert after[1] < 0.15
    assert after[0] > before[0] - 0.02
    assert (kept.repair["repaired"], result.repair["repaired"]) == (0, 1)
    assert figures(result.unrepaired_arrays) == before


def test_its_loss_is_the_cross_entropy_by_names_and_by_order():
    model, trusted = drift(FIRST, 50, 0), Trusted(module := network(), SAMPLES)
    expected = cross_entropy(holding(model)(SAMPLES[0]), SAMPLES[1]).item()
    for form in record(dict(reversed(model.items()))), list(model.values()):
        assert trusted(form) == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(module.state_dict(), network().state_dict())


def test_a_softmax_at_the_end_and_one_hot_labels_give_the_same_loss():
    (x, y), model = SAMPLES, record(drift(FIRST, 500, 0))
    expected = pytest.approx(Trusted(network(), SAMPLES)(model), rel=1e-5)
    assert Trusted(network().append(torch.nn.Softmax(1)), SAMPLES)(model) == expected
    assert Trusted(network(), (x, torch.eye(10)[y]))(model) == expected


@pytest.mark.parametrize("ending", [torch.nn.Identity(), torch.nn.Sigmoid()])
def test_a_single_logit_that_begins_between_0_and_1_is_not_taken_for_a_chance(ending):
    (layer := torch.nn.Linear(1, 1)).load_state_dict(
        {"weight": torch.zeros(1, 1), "bias": torch.tensor([0.5])}
    )
    trusted = Trusted(torch.nn.Sequential(layer, ending), (torch.ones(2, 1), torch.tensor([1, 1])))
    assert trusted([np.ones((1, 1)), np.ones(1)]) == pytest.approx(np.log1p(np.exp(-2)), rel=1e-5)


def test_one_copy_of_the_module_serves_every_reply(monkeypatch):
    trusted, models = Trusted(network(), SAMPLES), [drift(FIRST, n, 0) for n in (0, 90, 0)]
    expected = [cross_entropy(holding(each)(SAMPLES[0]), SAMPLES[1]).item() for each in models]
    trusted(record(FIRST))
    monkeypatch.setattr(torch.nn.Sequential, "__deepcopy__", lambda *_: 1 / 0, raising=False)
    assert [trusted(record(each)) for each in models] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", [FedAvg, FedAdam])
def test_the_last_model_is_repaired_once_and_before_it_is_evaluated(kind, halving):
    seen = []
    strategy = Screened(kind(), Robust(1), trusted=Trusted(network(), SAMPLES))
    result = started(strategy, evaluate_fn=lambda _, model: seen.append(arrays(model)))
    plain = started(Screened(kind(), Robust(1), trusted=Trusted(network(), SAMPLES, repair=False)))
    assert halving == [300]
    assert_halved(arrays(result.arrays), arrays(plain.arrays))
    assert_halved(seen[-1], arrays(plain.arrays))


def test_the_model_is_repaired_even_if_the_last_round_gives_none(halving):
    def failing(own, node, round):
        assert round < 2
        return drift(own, node, round)

    strategy = ScreenedFedAvg(rule=Robust(1), trusted=Trusted(network(), SAMPLES))
    result = started(strategy, failing)
    assert halving == [300]
    assert_halved(arrays(result.arrays), arrays(result.unrepaired_arrays))


def test_a_loss_function_repairs_nothing_and_the_result_says_so(halving):
    result = started(ScreenedFedAvg(rule=Robust(1), trusted=lambda model: 0.0))
    assert "gives only a loss" in result.repair["reason"]
    assert (halving, result.unrepaired_arrays) == ([], None)


def test_the_older_api_repairs_in_the_round_that_it_is_told(halving):
    def last(**options):
        strategy, model = legacy.ScreenedFedAvg(rule=Robust(1), **options), FIRST
        for round in 1, 2:
            sent = (list(drift(model, node, round).values()) for node in range(5))
            replies = (FitRes(Status(Code.OK, ""), ndarrays_to_parameters(s), 1, {}) for s in sent)
            results = [(GridClientProxy(node, None, 1), res) for node, res in enumerate(replies)]
            values = parameters_to_ndarrays(strategy.aggregate_fit(round, results, [])[0])
            model = dict(zip(FIRST, values, strict=True))
        return model

    trusted, plain = (Trusted(network(), SAMPLES, repair=on) for on in (True, False))
    assert_halved(last(trusted=trusted, num_rounds=2), last(trusted=plain))
    with pytest.raises(ConfigError, match="num_rounds of ServerConfig"):
        last(trusted=trusted)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Trusted(network, SAMPLES), "needs a torch module"),
        (lambda: Trusted(network(), SAMPLES[0]), "clean samples must be"),
        (lambda: Trusted(torch.nn.Linear(64, 10), SAMPLES), "no place for the model's array"),
        (lambda: Trusted(network().append(torch.nn.Linear(10, 2)), SAMPLES), "lacks 4.weight"),
        (lambda: lambda: 0.5, "must return a Trusted"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_node_trains(make, words):
    grid = LocalGrid([client_app(drift)] * 5)
    with pytest.raises(ConfigError, match=words):
        ScreenedFedAvg(rule=Robust(1), trusted=make()).start(grid, record(FIRST))
    assert not grid.sent


def test_bridge_mod_repairs_each_nodes_model_on_the_relay_and_on_devices(halving):
    def mod(repair):
        return partial(
            bridge_mod, trusted=lambda context: Trusted(network(), SAMPLES, repair=repair)
        )

    strategy = partial(Bridge, nx.complete_graph(5), algorithm="robust", b=1)
    plain, relayed = (started(strategy(), mods=[mod(repair)]) for repair in (False, True))
    grid = ThreadedGrid([client_app(drift, [mod(True)])] * 5, real=True)
    for id, port in zip(grid.ids, free_ports(5), strict=True):
        grid.contexts[id].node_config |= {"address": f"127.0.0.1:{port}", "insecure": True}
    direct = strategy(overlay="direct", insecure=True, round_grace=30).start(grid, record(FIRST), 2)

    assert len(halving) == relayed.repair["repaired"] + direct.repair["repaired"] == 10
    [folder], trained = Path("runs").glob("*-node-3"), arrays(plain.models[3])
    for model in arrays(relayed.models[3]), arrays(direct.models[3]):
        assert_halved(model, trained)
    saved, kept = (load_model(path, network()) for path in (folder, folder / "unrepaired"))
    assert_halved(saved.state_dict(), trained)
    assert_halved(saved.state_dict(), kept.state_dict())


APP = """
import torch
from bridge_flower import Trusted

def first(grid):
    return packed(weight=np.zeros((2, 3), np.float32))

def train(message, node, state):
    w = closer(read(message, key="weight"), node).astype(np.float32)
    return {"arrays": packed(weight=w), "metrics": counted()}

def evaluate(message, node, state):
    return {"metrics": counted(accuracy=float(read(message, key="weight").mean() / 4))}

def trusted(context):
    return Trusted(torch.nn.Linear(3, 2, bias=False), (torch.eye(3), torch.tensor([0, 1, 1])))
"""


@pytest.mark.usefixtures("halving")
@pytest.mark.parametrize("topology", ["server", "complete"])
def test_a_simulated_app_is_repaired_and_scored_by_its_own_evaluation(topology):
    keys = {"topology": topology, "trusted": "small:trusted"}
    plain, result = (run(small_app(APP), **keys, repair=on) for on in (False, True))
    assert_halved(result.models, plain.models)
    accuracy, repair = plain.summary["accuracy"]["mean"], result.summary["repair"]
    found = repair["accuracy_before"], repair["accuracy_after"], result.summary["accuracy"]["mean"]
    assert found == pytest.approx((accuracy, accuracy / 2, accuracy / 2))
    assert "The repair cost" in result.summary["warnings"][-1]


OWN_STRATEGY = """
from bridge_flower import ScreenedFedAvg, rules

def Strategy():
    return ScreenedFedAvg(rule=rules.Robust(1), trusted=trusted(None))
"""


def test_a_simulation_makes_and_reports_the_repair_of_an_apps_own_strategy(halving):
    app, keys = small_app(APP, OWN_STRATEGY), STAR | {"checkpoint-every": 1}
    plain, result = (run(app, **keys, repair=on) for on in (False, True))
    assert halving == [3]
    assert_halved(result.models, plain.models)
    assert "The repair cost" in result.summary["warnings"][-1]
    short = run(app, **keys, rounds=2)
    np.testing.assert_equal(run(app, **keys, resume=short.out, rounds=6).models, result.models)
