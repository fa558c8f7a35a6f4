from functools import partial

import numpy as np
import pytest
from federation import BAD_REPLIES, UNUSABLE, LocalGrid, assert_between, model, record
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
from flwr.server.strategy import FedAdam, FedAvg, FedAvgM, FedYogi

from bridge_flower import ConfigError, attack_mod
from bridge_flower.legacy import Screened, ScreenedFedAvg
from bridge_flower.rules import Bucketing, Bulyan, Krum, Median, TrimmedMean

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


class Mixed(ScreenedFedAvg, FedAdam):
    pass


def first_model():
    return {"initial_parameters": ndarrays_to_parameters(list(model().values()))}


@pytest.mark.parametrize("kind", [FedAvg, FedAdam, FedYogi, partial(FedAvgM, server_momentum=0.9)])
def test_a_wrapped_strategy_runs_as_if_every_client_had_sent_the_screened_model(kind):
    plain, wrapped = kind(**first_model()), [Screened(kind(**first_model()), TrimmedMean(1))]
    if kind is FedAdam:
        wrapped.append(Mixed(rule=TrimmedMean(1), **first_model()))
    for round in 1, 2:
        expected = named(plain.aggregate_fit(round, [result(3), result(3)], [])[0])
        for strategy in wrapped:
            results = [result(0, BAD_REPLIES["huge weight"]), *map(result, range(1, 5))]
            found = named(strategy.aggregate_fit(round, results, [])[0])
            np.testing.assert_allclose(found["weight"], expected["weight"], rtol=1e-5)
            assert (found["weight"].dtype, found["count"].dtype) == (np.float32, np.int64)


@pytest.mark.usefixtures("server")
def test_a_wrapped_strategy_of_ones_own_gets_the_true_losses_and_names_its_suspects():
    class Own(FedAvgM):
        def aggregate_evaluate(self, server_round, results, failures):
            return max(res.loss for _, res in results), {}

    first = ndarrays_to_parameters([np.zeros(3, np.float32)])
    inner = Own(initial_parameters=first, fraction_fit=0.2)
    assert last_loss(Screened(inner, TrimmedMean(1))) < 0.01

    strategy = Screened(Own(**first_model()), TrimmedMean(1), detect="rank")
    losses = [(result(n)[0], EvaluateRes(OK, 10.0**n, 1, {})) for n in (0, 1, 30)]
    assert strategy.aggregate_evaluate(1, losses, []) == (1e30, {})
    strategy.aggregate_fit(1, [*map(result, range(4)), result(4, BAD_REPLIES["huge"])], [])
    assert strategy.suspects[0]["node"] == "4"


def test_weights_follow_num_examples():
    results = [result(node, examples=1 + 2 * (node > 2)) for node in range(5)]
    parameters, _ = ScreenedFedAvg(rule=Median(1), max_share=0.4).aggregate_fit(1, results, [])
    assert named(parameters)["weight"][0, 0] == 3


def test_the_result_does_not_depend_on_the_clients_ids():
    def outcome(seed):
        ids = np.random.default_rng(seed).permutation(9).tolist()
        replies = [result(node**3, lambda content: content.pop("metrics"))[1] for node in range(9)]
        results = [(result(place)[0], replies[node]) for place, node in enumerate(ids)]
        return ScreenedFedAvg(rule=Bucketing(Median(1))).aggregate_fit(1, results, [])

    assert outcome(0) == outcome(1) == outcome(2)


def test_a_run_with_no_usable_result_fails():
    results = [result(node, UNUSABLE["wrong size"]) for node in range(3)]
    with pytest.raises(ConfigError, match=r"for 3 of 3 replies: array 0 has shape \(7,\)"):
        ScreenedFedAvg(rule=Median(), **first_model()).aggregate_fit(1, results, [])

    strategy, failures = Screened(FedAvg(), Median()), [OSError("disk full")] * 3
    for round in 1, 2:
        assert strategy.aggregate_fit(round, [], failures) == (None, {})
    with pytest.raises(ConfigError, match="disk full"):
        strategy.aggregate_fit(3, [], failures)
