from functools import partial

import numpy as np
import pytest
from federation import BAD_REPLIES, LocalGrid, assert_between, model, record
from flwr.app import Context, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import (
    Code,
    EvaluateRes,
    FitRes,
    Parameters,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server import Server, SimpleClientManager
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg

from bridge_flower import attack_mod
from bridge_flower.legacy import ScreenedFedAvg
from bridge_flower.rules import Bulyan, Krum, Median, TrimmedMean

OK = Status(Code.OK, "")


def result(node, spoil=lambda content: None, examples=5):
    metrics = MetricRecord({"loss": node / 10, "num-examples": examples})
    content = RecordDict({"arrays": record(model(node)), "metrics": metrics})
    spoil(content)
    metrics = dict(content.get("metrics", {}))
    tensors = [array.data for array in content["arrays"].values()]
    res = FitRes(OK, Parameters(tensors, "numpy.ndarray"), metrics.pop("num-examples", 0), metrics)
    return GridClientProxy(node, None, 1), res


def named(parameters):
    return dict(zip(model(), parameters_to_ndarrays(parameters), strict=True))


def weighted(reports):
    return {"loss": sum(n * report["loss"] for n, report in reports) / sum(n for n, _ in reports)}


@pytest.mark.parametrize("rule", [TrimmedMean(2), Median(), Krum(2), Bulyan(2)], ids=repr)
@pytest.mark.parametrize("kind", BAD_REPLIES)
def test_one_bad_reply_of_eleven_leaves_the_model_in_the_honest_range(rule, kind):
    results = [result(0, BAD_REPLIES[kind]), *map(result, range(1, 11))]
    strategy = ScreenedFedAvg(rule=rule, fit_metrics_aggregation_fn=weighted)
    parameters, metrics = strategy.aggregate_fit(1, results, [])

    assert_between(named(parameters), model(1), model(10))
    assert 0.1 <= metrics["loss"] <= 1


def test_zero_examples_everywhere_divide_nothing_by_zero():
    strategy = ScreenedFedAvg(rule=TrimmedMean(1), fit_metrics_aggregation_fn=weighted)
    parameters, metrics = strategy.aggregate_fit(1, [result(n, examples=0) for n in range(5)], [])
    assert_between(named(parameters), model(2), model(2))
    assert metrics["loss"] == pytest.approx(0.2)


def test_the_loss_is_the_median_and_text_reaches_the_users_function():
    results = [
        (GridClientProxy(n, None, 1), EvaluateRes(OK, loss, 10**n, {"site": "ab"[n % 2]}))
        for n, loss in enumerate([1.0, 2.0, 3.0, float("nan"), 1e30, 0.5])
    ]

    def sites(reports):
        return {"sites": "".join(report["site"] for _, report in reports)}

    strategy = ScreenedFedAvg(rule=Median(), evaluate_metrics_aggregation_fn=sites)
    assert strategy.aggregate_evaluate(1, results, []) == (2.0, {"sites": "ababab"})


def test_a_lone_evaluation_is_not_believed():
    lone = [(GridClientProxy(0, None, 1), EvaluateRes(OK, 1e30, 1, {}))]
    assert ScreenedFedAvg(rule=Median()).aggregate_evaluate(1, lone, [OSError()] * 4) == (None, {})


def test_a_client_has_one_vote():
    results = [result(1), result(2), *[result(3, BAD_REPLIES["huge"])] * 5]
    parameters, _ = ScreenedFedAvg(rule=Median()).aggregate_fit(1, results, [])
    assert named(parameters)["weight"][0, 0] == 2


def test_a_round_can_keep_the_last_model(caplog):
    results = [result(node) for node in range(4)]
    assert ScreenedFedAvg(rule=TrimmedMean(2)).aggregate_fit(1, results, []) == (None, {})
    assert "Kept the last model: 4 good replies" in caplog.text
    strict = ScreenedFedAvg(rule=Median(), accept_failures=False)
    assert strict.aggregate_fit(1, results, [TimeoutError()]) == (None, {})


class Halfway(NumPyClient):
    """Moves half of the way to ten."""

    def __init__(self, node):
        self.node = node

    def get_parameters(self, config):
        return [np.full(3, np.nan if self.node == 0 else 1, np.float32)]

    def fit(self, parameters, config):
        return [(parameters[0] + 10) / 2], 1, {}

    def evaluate(self, parameters, config):
        return float(abs(parameters[0] - 10).max()), 1, {}


def last_loss(strategy):
    def client_fn(context: Context):
        return Halfway(context.node_config["partition-id"]).to_client()

    grid = LocalGrid([ClientApp(client_fn, mods=[attack_mod("gaussian", [0], 100)])] * 5)
    clients = SimpleClientManager()
    for id in grid.ids:
        clients.register(GridClientProxy(id, grid, 1))
    history, _ = Server(client_manager=clients, strategy=strategy).fit(10, timeout=None)
    return history.losses_distributed[-1][1]


@pytest.mark.usefixtures("server")
def test_a_numpy_client_app_survives_an_attacker_that_fedavg_does_not():
    start = partial(ndarrays_to_parameters, [np.zeros(3, np.float32)])
    assert last_loss(ScreenedFedAvg(rule=TrimmedMean(1), initial_parameters=start())) < 0.01
    assert last_loss(FedAvg(initial_parameters=start())) > 1


@pytest.mark.usefixtures("server")
def test_the_first_model_is_not_one_clients_word():
    assert last_loss(ScreenedFedAvg(rule=TrimmedMean(2))) < 0.01
