"""`attack_mod` in Flower's own loop, held against a simulation of the same attack."""

import numpy as np
import pytest
from federation import LocalGrid, model, record
from flwr.app import Context, Message, RecordDict
from small_apps import run, small_app

from bridge_flower import ConfigError, attack_mod
from bridge_flower.tasks.app.project import Project

pytestmark = pytest.mark.usefixtures("server")

ATTACKERS, SEED = [2, 5], 4
UNLIKE = """
ROUNDS = 3

def first(grid):
    return packed(w=np.zeros((3, 4), np.float32), bias=np.zeros(3, np.float32))

def train(message, node, state):
    '''Each node has an optimum of its own, and counts its rounds in its state.'''
    state["kept"] = MetricRecord({"steps": 1 + (state["kept"]["steps"] if state else 0)})
    rng, trained = np.random.default_rng(node), {}
    for key, array in message.content.pop("arrays").items():
        step = rng.normal(2, 1, array.shape) - array.numpy()
        trained[key] = np.float32(array.numpy() + step / (1 + state["kept"]["steps"]))
    return {"arrays": packed(**trained), "metrics": counted()}
"""
SCREENED = """
from bridge_flower import ScreenedFedAvg, rules
Strategy = lambda: ScreenedFedAvg(rule=rules.Robust(b=2))
"""
ATTACKS = dict.fromkeys(
    ["sign-flip", "ipm-step", "shrink", "alie", "dissensus", "gaussian", "rotate", "starve"], 0.7
) | {"sidestep": 2.0, "graft": 2.0, "mimic": None}


def under(mod, *sources):
    server, client = Project.read(small_app(*sources), {}).load()
    server(LocalGrid([lambda *given: mod(*given, client)] * 7), Context(1, 1, {}, RecordDict(), {}))
    return np.concatenate(server.result.arrays.to_numpy_ndarrays(), axis=None)


@pytest.mark.parametrize("algorithm", ["dgd", "robust"])
@pytest.mark.parametrize(("attack", "scale"), ATTACKS.items())
def test_omniscient_attackers_give_the_simulations_model(attack, scale, algorithm):
    keys = {"topology": "server", "algorithm": algorithm, "b": 2, "seed": SEED}
    keys |= {"byzantine": ATTACKERS, "attack": attack} | ({"attack-scale": scale} if scale else {})
    expected = run(small_app(UNLIKE), **keys).models["server"]
    mod = attack_mod(attack, ATTACKERS, scale, SEED, omniscient=True)
    found = under(mod, UNLIKE, SCREENED * (algorithm == "robust"))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_dissensus_undoes_the_honest_steps_where_they_are_like_its_own():
    alike = "def closer(w, node):\n    return w + 1"
    np.testing.assert_allclose(under(attack_mod("dissensus", ATTACKERS), alike), 0, atol=1e-9)


def test_what_needs_the_honest_nodes_is_refused_without_them():
    with pytest.raises(ConfigError, match="omniscient=True"):
        attack_mod("mimic", [0])

    def echo(message, context):
        return Message(RecordDict({"arrays": record(model())}), reply_to=message)

    message = Message(RecordDict(), 1, "train")
    context = Context(1, 1, {"partition-id": 0}, RecordDict(), {})
    with pytest.raises(ConfigError, match="num-partitions"):
        attack_mod("alie", [0], omniscient=True)(message, context, echo)
