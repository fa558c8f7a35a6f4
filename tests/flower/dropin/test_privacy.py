"""Screening together with Flower's differential privacy and secure aggregation."""

import copy
import random
import runpy
from functools import partial

import numpy as np
import pytest
import torch
from federation import LocalGrid, client_app, record
from flwr.app import ArrayRecord, ConfigRecord, Context, RecordDict
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig, SimpleClientManager
from flwr.server import strategy as older
from flwr.server.workflow import SecAggPlusWorkflow, SecAggWorkflow
from flwr.serverapp import strategy as newer
from opacus.accountants import RDPAccountant
from opacus.validators import ModuleValidator
from repository import ROOT

from bridge_flower import ConfigError, Screened, ScreenedFedAvg, attack_mod, legacy
from bridge_flower.rules import Median

pytestmark = pytest.mark.usefixtures("server")

WRAPPERS = [
    f"DifferentialPrivacy{side}Side{kind}Clipping"
    for side in ("Server", "Client")
    for kind in ("Fixed", "Adaptive")
]
IDLE = client_app(lambda own, node, round: own)


def private(module, name, strategy):
    options = {"clipping_norm": 1.0} if "Fixed" in name else {"clipped_count_stddev": 10.0}
    return getattr(module, name)(strategy, noise_multiplier=1.0, num_sampled_clients=5, **options)


@pytest.mark.parametrize("name", WRAPPERS)
def test_central_noise_is_refused_inside_and_outside_before_anyone_trains(name):
    class Holder(newer.FedAvg):
        def __init__(self, inner):
            self.inner = inner

    with pytest.raises(ConfigError, match=f"{name} sizes its noise for a mean"):
        Screened(Holder(private(newer, name, newer.FedAvg())), Median())
    grid = LocalGrid([IDLE] * 5)
    for screened in Screened(newer.FedAdam(), Median()), ScreenedFedAvg(rule=Median()):
        with pytest.raises(ConfigError, match="Opacus"):
            private(newer, name, screened).start(grid, record({"w": np.zeros(3)}), 1)
    assert not grid.sent


def older_strategies():
    first = {"initial_parameters": ndarrays_to_parameters([np.zeros(3)])}
    return [
        legacy.Screened(older.FedAvg(**first), Median()),
        legacy.ScreenedFedAvg(rule=Median(), **first),
    ]


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_older_apis_central_noise_is_refused_too(name):
    with pytest.raises(ConfigError, match=name):
        legacy.Screened(private(older, name, older.FedAvg()), Median())
    for screened in older_strategies():
        with pytest.raises(ConfigError, match=name):
            private(older, name, screened).initialize_parameters(SimpleClientManager())


@pytest.mark.parametrize(
    "workflow", [SecAggPlusWorkflow(3, 2), SecAggWorkflow(2)], ids=["+", "plain"]
)
def test_secure_aggregation_is_refused_before_anyone_trains(workflow):
    for strategy in older_strategies():
        grid = LocalGrid([IDLE] * 5)
        context = Context(1, 1, {}, RecordDict(), {})
        context = LegacyContext(context, ServerConfig(num_rounds=1), strategy)
        with pytest.raises(ConfigError, match="only the sum of the models"):
            workflow(grid, prepared(context))
        assert not grid.sent


def prepared(context):
    """Give a context what `DefaultWorkflow` does before it calls the workflow of a round."""
    context.state["config"] = ConfigRecord({"current_round": 1})
    context.state["parameters"] = record({"0": np.zeros(3)})
    return context


def private_run(monkeypatch, attackers, rounds, seed=0):
    """Run the documented example on the example app's network and data, with repeatable noise."""
    monkeypatch.setattr("secrets.randbits", random.Random(seed).getrandbits)
    task = runpy.run_path(ROOT / "strategies/pytorch-app/digits_pytorch/task.py")

    def dataset(context):
        node = context.node_config["partition-id"]
        x, y = task["digits"](False, node, 10)
        size = 70 if node == 9 else len(y)  # a small site spends its budget faster
        return torch.utils.data.TensorDataset(x[:size], y[:size])

    torch.manual_seed(seed)
    net = ModuleValidator.fix(task["network"]())
    names = runpy.run_path(ROOT / "strategies/opacus_app.py")
    app = names["client_app"](lambda: copy.deepcopy(net), dataset)
    attack, strategy = attack_mod("gaussian", range(attackers), 10), names["strategy"]
    strategy.fraction_evaluate = 0
    grid = LocalGrid([partial(attack, call_next=app)] * 10)
    result = strategy.start(grid, ArrayRecord(net.state_dict()), rounds)
    net.load_state_dict(result.arrays.to_torch_state_dict())
    accuracy = task["accuracy"](net, task["digits"](True))
    return accuracy, result.train_metrics_clientapp[rounds]["max_epsilon"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_documented_dp_sgd_learns_under_attack_and_reports_the_true_budget(monkeypatch):
    accuracy, epsilon = private_run(monkeypatch, attackers=2, rounds=8)
    accountant = RDPAccountant()
    for _ in range(8 * 2):  # the small site's steps, each on half of its samples
        accountant.step(noise_multiplier=2.0, sample_rate=0.5)

    assert epsilon == pytest.approx(accountant.get_epsilon(1e-5))
    assert accuracy > 0.6
