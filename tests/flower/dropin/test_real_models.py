"""What every drop-in strategy must do with the models that people really have."""

import subprocess
import sys

import networkx as nx
import numpy as np
import pytest
from federation import LocalGrid, arrays, client_app, record
from flwr.clientapp.mod import message_size_mod
from repository import HELPERS

from bridge_flower import BridgeT, ConfigError, ScreenedFedAvg, attack_mod, bridge_mod
from bridge_flower.rules import TrimmedMean

pytestmark = pytest.mark.usefixtures("server")

STRATEGIES = {
    "server": lambda: ScreenedFedAvg(rule=TrimmedMean(1)),
    "peers": lambda: BridgeT(nx.complete_graph, b=1),
    "exact": lambda: BridgeT(nx.complete_graph, b=1, exact_order=True),
}
AWKWARD = {
    "half": np.ones((2, 2), np.float16),
    "embedding": np.zeros((4, 8), np.float32),
    "double": np.full(3, 1 + 2.0**-40),
    "scalar": np.array(2, np.float32),
    "empty": np.zeros((0, 3), np.float32),
    "transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "counter": np.array(2**60 + 1),
    "mask": np.array([True, False]),
    "attention": np.array([0, -np.inf], np.float32),
    "head": np.zeros((4, 8), np.float32),
    "untied": np.zeros((4, 8), np.float32),
}


def train(own, node, round):
    own["embedding"] = own["head"] = own["head"] + np.float32(node)
    return own | {"untied": own["untied"] - np.float32(node)}


@pytest.mark.parametrize("kind", STRATEGIES)
def test_an_awkward_model_comes_back_as_it_went_in(kind):
    inputs = []

    def watched(own, node, round):
        inputs.extend([dict(own)] * (node != 0))
        return train(own, node, round)

    app = client_app(watched, [attack_mod("gaussian", [0], scale=50), bridge_mod])
    result = STRATEGIES[kind]().start(LocalGrid([app] * 6), record(AWKWARD), 3)

    for found in [*inputs, arrays(result.arrays)]:
        assert list(found) == list(AWKWARD)
        np.testing.assert_array_equal(found["embedding"], found["head"])
        for key in AWKWARD.keys() - {"embedding", "head", "untied"}:
            np.testing.assert_array_equal(found[key], AWKWARD[key], strict=True)
    assert found["untied"].max() < 0 < found["head"].min()


def test_a_node_keeps_exactly_what_it_trained():
    trained = {"w": np.float32([1e-9, 1e-5, 0.1])}
    grid = LocalGrid([client_app(lambda *_: trained, [message_size_mod, bridge_mod])] * 4)
    result = STRATEGIES["peers"]().start(grid, record({"w": np.float32([1, 1e3, 1e4])}), 1)
    np.testing.assert_array_equal(result.models[0]["w"].numpy(), trained["w"])


def test_numpy_models_never_load_torch():
    program = """
import sys, networkx
from federation import *
from bridge_flower import *
import bridge_flower.legacy
from bridge_flower.rules import Median
from bridge_flower.tasks.app.flower_internals import allow_messages

allow_messages()
app = client_app(lambda own, node, round: model(node), [attack_mod("nan", [0]), bridge_mod])
for strategy in ScreenedFedAvg(rule=Median()), BridgeM(networkx.complete_graph):
    assert arrays(strategy.start(LocalGrid([app] * 4), record(model()), 1).arrays)["bias"][0] == 2
assert not {"torch", "ray"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=HELPERS)


def lies(mod, rounds=2):
    sent = {node: [] for node in range(3)}

    def tap(node):
        return lambda reply: sent[node].append(reply) or [reply]

    app = client_app(lambda own, node, round: {"w": np.ones(500), "n": np.array(3)}, [mod])
    grid = LocalGrid([app] * 3, {node: tap(node) for node in sent})
    strategy = ScreenedFedAvg(rule=TrimmedMean(0), fraction_evaluate=0)
    strategy.start(grid, record({"w": np.ones(500), "n": np.array(3)}), rounds)
    return sent


def test_the_attack_mod_changes_the_chosen_nodes_alone_and_repeats():
    once, again = (lies(attack_mod("gaussian", [1], scale=10)) for _ in range(2))
    first, second = (arrays(reply.content["arrays"]) for reply in once[1])

    assert first["w"].std() == pytest.approx(10, rel=0.15)
    assert first["n"] == 3
    assert not np.array_equal(first["w"], second["w"])
    assert once[1][1].content["arrays"] == again[1][1].content["arrays"]
    assert all((arrays(r.content["arrays"])["w"] == 1).all() for r in once[0] + once[2])


@pytest.mark.parametrize(
    ("attack", "holds"),
    [
        ("none", lambda w: (w == 1).all()),
        ("uniform", lambda w: ((w >= -1) & (w < 0)).all()),
        ("nan", lambda w: not np.isfinite(w).any()),
        ("huge", lambda w: (abs(w) == 3e38).all()),
        (lambda w: -w, lambda w: (w == -1).all()),
    ],
)
def test_the_attack_mod_sends_what_it_is_told(attack, holds):
    [reply] = lies(attack_mod(attack, [1]), 1)[1]
    assert holds(reply.content["arrays"]["w"].numpy())


@pytest.mark.parametrize("attack", ["malformed", "silent"])
def test_garbage_and_silence_are_dropped(attack, caplog):
    lies(attack_mod(attack, [1]), 4)
    assert caplog.text.count("Dropped the reply") == 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("adaptive", [0]), "no real node can"),
        (("gausian", [0]), "Did you mean gaussian"),
        (("nan", [0], 2.0), "has no scale"),
        (("nan", 2), "List partition-ids"),
    ],
)
def test_attacks_that_cannot_be_honoured_are_refused(arguments, words):
    with pytest.raises(ConfigError, match=words):
        attack_mod(*arguments)
