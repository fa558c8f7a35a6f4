"""An app's privacy noise: whose it is, and where central noise is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from app_peers import alone, start, write
from small_apps import GRAPH, STAR, run, small_app

from bridge_flower import ConfigError
from bridge_flower.tasks.generators import seed_from_entropy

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


DRAWING = """
import json, random, torch

def note(where, more=()):
    drawn = [random.random(), np.random.random(), torch.rand(1, dtype=torch.float64).item()]
    with open("draws", "a") as file:
        print(json.dumps([where, [*drawn, *more]]), file=file)

START = np.random.normal(size=3) + torch.randn(3).numpy() + random.random()
own_generator = np.random.default_rng(np.random.randint(2**31))
random.seed(0), np.random.seed(0), torch.manual_seed(0)

class Strategy(strategies.FedAvg):
    def configure_train(self, *arguments):
        note("configure")
        return super().configure_train(*arguments)

def first(grid):
    grid.send_and_receive([Message(RecordDict(), id, "query") for id in grid.get_node_ids()])
    return packed(w=START + np.random.random())

def query(message, node, state):
    state["secret"] = ConfigRecord({"key": np.random.random()})
    return {}

def noting(name, plain):
    def call(message, node, state):
        note(name, [own_generator.random(), state["secret"]["key"]])
        return plain(message, node, state)
    return call

train, evaluate = noting("train", train), noting("evaluate", evaluate)
"""


def taken_draws():
    draws = [json.loads(line) for line in Path("draws").read_text().splitlines()]
    Path("draws").unlink()
    return draws


def test_a_peer_shares_its_first_model_and_no_other_draw():
    write(app=small_app(DRAWING), rounds=2, byzantine=0)
    firsts, draws = [], []
    for out in ("one", "other"):  # as a neighbour would try it, with the same files
        firsts.append((peer := start(out=out)).plan.initial())
        alone(peer)
        draws.append(taken_draws())
    assert {where for where, _ in draws[0]} == {"configure", "train", "evaluate"}
    one, other = ({number for _, numbers in each for number in numbers} for each in draws)
    assert not one & other
    np.testing.assert_array_equal(*firsts)
    np.testing.assert_array_equal(firsts[0], start("0").plan.initial())


def test_a_simulation_repeats_every_draw():
    app = small_app(DRAWING)
    once, again = ((run(app, **GRAPH, rounds=2), taken_draws())[1] for _ in range(2))
    assert once == again


def test_torch_gets_more_entropy_than_its_seed_holds():
    seed_from_entropy()
    seed, drawn = torch.initial_seed(), torch.randn(5000)
    assert not torch.equal(drawn, torch.randn(5000, generator=torch.Generator().manual_seed(seed)))
    assert (abs(drawn.mean()) < 0.1, abs(drawn.std() - 1) < 0.1) == (True, True)
