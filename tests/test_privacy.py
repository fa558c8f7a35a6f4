"""Screening together with Flower's differential privacy and secure aggregation."""

import re
from pathlib import Path

import numpy as np
import pytest
from federation import LocalGrid, client_app, record
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig, SimpleClientManager
from flwr.server import strategy as older
from flwr.server.workflow import SecAggPlusWorkflow, SecAggWorkflow
from flwr.serverapp import strategy as newer

from bridge_flower import ConfigError, Screened, ScreenedFedAvg, legacy
from bridge_flower.rules import Median, TrimmedMean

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


def test_the_documented_noise_at_the_clients_reaches_the_server_and_is_screened():
    page = (Path(__file__).parent.parent / "docs/drop-in.md").read_text()
    [source] = re.findall(r"<!-- local-dp -->\n```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(source, names)
    app, mod = ClientApp(), names["noise"]

    @app.train(mods=[mod])
    def _(message, context):
        trained = record({"w": message.content["arrays"]["w"].numpy() + 10})
        return Message(RecordDict({"arrays": trained}), reply_to=message)

    attacker = client_app(lambda own, node, round: {"w": own["w"] + 1e6})
    sent = []
    grid = LocalGrid([app] * 6 + [attacker], {0: lambda reply: sent.append(reply) or [reply]})
    strategy = Screened(newer.FedAvg(fraction_evaluate=0), TrimmedMean(1))
    result = strategy.start(grid, record({"w": np.zeros(20_000, np.float32)}), 1)

    deviation = mod.sensitivity * np.sqrt(2 * np.log(1.25 / mod.delta)) / mod.epsilon
    assert sent[0].content["arrays"]["w"].numpy().std() == pytest.approx(deviation, rel=0.05)
    assert 0 < np.abs(result.arrays["w"].numpy()).max() < 5 * deviation
