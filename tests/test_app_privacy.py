"""An app's privacy noise: whose it is, and where central noise is refused."""

import pytest
from small_apps import GRAPH, STAR, run, small_app

from bridge_flower import ConfigError

OLDER = """
from flwr.client import NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, strategy as older

class Client(NumPyClient):
    def fit(self, parameters, config):
        return parameters, 5, {}

    def evaluate(self, parameters, config):
        return 1.0, 5, {"accuracy": 0.5}

class Renamed(older.DPFedAvgFixed):
    pass

plain = older.FedAvg(initial_parameters=ndarrays_to_parameters([np.zeros(3)]))
client_app = ClientApp(lambda context: Client().to_client())
server_app = ServerApp(server_fn=lambda context: ServerAppComponents(strategy=strategy))
"""
NEWER = """
import functools, types

def noisy(multiplier=1.0):
    wrapper = strategies.DifferentialPrivacyServerSideFixedClipping
    return wrapper(strategies.FedAvg(), multiplier, 10.0, 7)

def holding(held):
    strategy = strategies.FedAvg()
    strategy.held = held
    return lambda: strategy
"""
WRAPPED = [
    (OLDER, "strategy = older.DPFedAvgFixed(plain, 7, 1.0, server_side_noising=True)"),
    (OLDER, "strategy = older.DPFedAvgAdaptive(plain, 7, noise_multiplier=0.1)"),
    (OLDER, "strategy = Renamed(plain, 7, 1.0)"),
    (OLDER, "strategy = older.DifferentialPrivacyClientSideFixedClipping(plain, 1.0, 1.0, 7)"),
    (NEWER, "Strategy = noisy"),
    (NEWER, "Strategy = holding([noisy()])"),
    (NEWER, "Strategy = holding({'late': (holding(noisy())(),)})"),
    (NEWER, "Strategy = holding(types.SimpleNamespace(inner=noisy()))"),
    (NEWER, "Strategy = holding(functools.partial(noisy().aggregate_train))"),
    (NEWER, "Strategy = holding((lambda inner: lambda: inner)(noisy()))"),
]


@pytest.mark.parametrize("source", WRAPPED, ids=[line for _, line in WRAPPED])
@pytest.mark.parametrize("keys", [STAR | {"algorithm": "bridge-t"}, GRAPH], ids=["rule", "graph"])
def test_central_noise_is_refused_however_it_is_held(source, keys):
    with pytest.raises(ConfigError, match=r"sizes its noise for a mean.*Opacus"):
        run(small_app(*source), **keys)


def test_central_noise_runs_on_a_mean_and_mere_clipping_behind_a_rule():
    assert run(small_app(NEWER, "Strategy = noisy"), **STAR).summary["rounds"] == 6
    clipping = small_app(NEWER, "Strategy = lambda: noisy(0.0)")
    assert run(clipping, topology="server", algorithm="bridge-t").summary["accuracy"]["mean"] > 0.9
