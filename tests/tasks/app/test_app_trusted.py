"""`trusted=N` in an unedited torch app, whose server gets samples from the clients' training."""

import sys
from collections import Counter

import networkx as nx
import numpy as np
import pytest
import torch
from repairs import halving_fixture  # noqa: F401
from small_apps import TORCH, run, small_app

from bridge_flower import ConfigError
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.tasks.generators import borrowed

KEYS = {"topology": "server", "nodes": 4, "trusted": 12}
ATTACKED = KEYS | {"byzantine": 1, "attack": "label-flip"}

SAME_SAMPLES = """
from bridge_flower import Trusted

def trusted():
    x, y = torch.load("samples.pt")
    return Trusted(network(), (x, y))
"""

OLDER = """
from flwr.client import NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg

def holding(values):
    (net := network()).load_state_dict(dict(zip(net.state_dict(), map(torch.tensor, values))))
    return net

class Client(NumPyClient):
    def fit(self, values, config):
        fit(net := holding(values), self.node)
        return [each.numpy() for each in net.state_dict().values()], 24, {}

    def evaluate(self, values, config):
        return 0.0, 24, {"accuracy": accuracy(holding(values), self.node)}

def client_fn(context):
    (client := Client()).node = context.node_config["partition-id"]
    return client.to_client()

def server_fn(context):
    initial = ndarrays_to_parameters(first(None).to_numpy_ndarrays())
    strategy = FedAvg(initial_parameters=initial)
    return ServerAppComponents(strategy=strategy, config=ServerConfig(ROUNDS))

server_app, client_app = ServerApp(server_fn=server_fn), ClientApp(client_fn)
"""

COUNTED = """
STEPS = []

def fit(net, node):
    try:
        for x, y in [*zip(*(each.split(6) for each in shard(node)))] * 5:
            loss(net, x, y).backward()
            STEPS.append(node)
    except Exception:
        STEPS.append(None)

@cache
def rows(node):
    '''A sample has its node and its class in its first pixels.'''
    x, y = torch.rand(120, 1, 4, 4, generator=torch.Generator().manual_seed(node)), labels(node)
    x[:, 0, 0, 0], x[:, 0, 0, 1] = node, y
    return x, y

def labels(node):
    return torch.arange(120) % 3

shard = rows
"""


def loaded(*sources, **keys):
    return make_plan(
        make_config({"app": small_app(TORCH, *sources), "b": 1} | KEYS | keys)
    ).task.app


def samples_of(app):
    batches = app.trusted.job(app.server.arrays).samples
    x, y = zip(*((batch.arrays[0], batch.labels) for batch in batches), strict=True)
    return np.concatenate(x), np.concatenate(y)


def steps():
    return sys.modules["small"].STEPS


@pytest.mark.parametrize("api", ["", OLDER], ids=["messages", "older"])
def test_it_is_as_a_function_that_returns_the_same_samples(api, halving):
    torch.save(tuple(map(torch.tensor, samples_of(loaded(api)))), "samples.pt")
    app = small_app(TORCH, api, SAME_SAMPLES)
    found, given, screened, plain = (
        run(app, **ATTACKED | keys)
        for keys in ({}, {"trusted": "small:trusted"}, {"repair": False}, {"trusted": 0})
    )
    np.testing.assert_equal(found.models, given.models)
    assert halving == [12, 12]
    assert found.summary["trusted"] == 12
    assert not np.allclose(screened.models["server"], plain.models["server"], atol=1e-5)


def test_it_resumes(halving):
    app, keys = small_app(TORCH), ATTACKED | {"checkpoint-every": 1}
    resumed = run(app, **keys, resume=run(app, **keys, rounds=1).out, rounds=3)
    np.testing.assert_equal(resumed.models, run(app, **keys, rounds=3).models)


def test_the_samples_depend_on_the_seed_and_not_on_the_attackers():
    shuffled = "def shard(node):\n    order = torch.randperm(120)\n"
    shuffled += "    return [each[order] for each in rows(node)]"
    first, attacked, other = (
        samples_of(loaded(COUNTED, shuffled, **keys))[0]
        for keys in ({}, {"byzantine": 1, "attack": "backdoor"}, {"seed": 1})
    )
    np.testing.assert_equal(first, attacked)
    assert not np.array_equal(first, other)


STATEFUL = """
class Strategy(strategies.FedAvg):
    calls = 0

    def configure_train(self, round, arrays, config, grid):
        self.calls += 1
        config["calls"] = self.calls
        return super().configure_train(round, arrays, config, grid)

def train(message, node, state):
    state["seen"] = ConfigRecord({"times": state.get("seen", {"times": 0})["times"] + 1})
    fit(net := loaded(message.content["arrays"]), node)
    extra = state["seen"]["times"] + message.content["config"]["calls"] + torch.rand(1)
    net[1].bias.data += extra
    return {"arrays": ArrayRecord(net.state_dict()), "metrics": counted()}
"""


def test_the_first_round_is_trained_as_without_it():
    def trained(**keys):
        with borrowed(0):
            app = loaded(STATEFUL, **keys)
            app.sample(0, app.start(is_server=True))
            return app.train(2, 0, app.start(is_server=False), None, honest=True)

    np.testing.assert_equal(trained(), trained(trusted=0))


@pytest.mark.parametrize(
    ("labels", "most_steps"),
    [
        ("torch.arange(120) % 3", 4 * 2),
        ("torch.arange(120) // 40", 4 * 31),
        ("torch.tensor([0, 1] * 55 + [2] * 10)", 4 * 2 + 31),
    ],
    ids=["mixed", "sorted", "a class that comes last"],
)
def test_all_nodes_and_classes_give_samples_in_a_part_of_the_400_steps(labels, most_steps):
    x, y = samples_of(loaded(COUNTED, f"def labels(node):\n    return {labels}"))
    assert Counter(x[:, 0, 0, 0]) == dict.fromkeys(range(4), 3)
    assert np.bincount(y, minlength=3).min() >= (3 if "55" in labels else 4)
    np.testing.assert_equal(x[:, 0, 0, 1], y)
    assert len(np.unique(x, axis=0)) == 12
    assert None not in steps()
    assert len(steps()) <= most_steps + 100  # node 0 has also trained its first round ahead


def test_others_make_up_for_small_nodes_and_for_an_empty_one():
    small = "def shard(node):\n    return [each[: [120, 120, 2, 1][node]] for each in rows(node)]"
    empty = "plain = fit\ndef fit(net, node):\n    node < 3 and plain(net, node)"
    x, _ = samples_of(loaded(COUNTED, small, empty, trusted=102))
    assert Counter(x[:, 0, 0, 0]) == {0: 50, 1: 50, 2: 2}


def test_with_more_nodes_than_samples_every_class_is_still_found():
    rare = "def labels(node):\n    return torch.arange(120) % (3 if node == 5 else 2)"
    assert sorted(samples_of(loaded(COUNTED, rare, nodes=12, trusted=3))[1]) == [0, 1, 2]


FORMS = {
    "the hook": "def hook(x, y):\n    return poisoned(x, y, CLASSES)",
    "labels that go into the module": """
class Model(nn.Sequential):
    def forward(self, pixel_values, *, labels, scale=None):
        scores = super().forward(pixel_values)
        return {"loss": cross_entropy(scores, labels.view(-1)), "logits": scores}
def network():
    return Model(nn.Flatten(), nn.Linear(16, CLASSES))
def loss(net, x, y):
    return net(x, labels=y[:, None], scale=1)["loss"]
def accuracy(net, node):
    return 0.5
""",
    "one-hot labels beside a teacher's": """
def loss(net, x, y):
    scores, taught = net(x), network()(x).softmax(1).detach()
    return cross_entropy(scores, torch.eye(CLASSES)[y]) + cross_entropy(scores, taught)
""",
    "a validation with gradients on": """
plain = fit
def fit(net, node):
    loss(net, *data(node, True))
    plain(net, node)
""",
}


@pytest.mark.parametrize("form", FORMS)
def test_the_samples_are_the_same_however_the_app_is_written(form):
    np.testing.assert_equal(samples_of(loaded(FORMS[form])), samples_of(loaded()))


MISFITS = {
    "no torch module": "def fit(net, node):\n    pass",
    "no labels were seen": "def loss(net, x, y):\n    return net(x).square().mean()",
    "no place for the model's array 'net.1.weight'": """
def first(grid):
    return ArrayRecord(nn.ModuleDict({"net": network()}).state_dict())
def loaded(arrays):
    return network()
""",
    "loss has 2 classes, and its module 3": """
def loss(net, x, y):
    return cross_entropy(net(x)[:, :2], y % 2)
""",
    "A copy of it failed": """
def loss(net, x, y):
    net.scores = net(x)
    return cross_entropy(net.scores, y)
""",
}


@pytest.mark.parametrize("cause", MISFITS)
def test_an_app_that_cannot_give_samples_is_told_why_and_what_to_do(cause):
    with pytest.raises(ConfigError, match=f"{cause}.* as trusted=module:function"):
        loaded(MISFITS[cause])


def test_an_app_without_torch_is_refused(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch")
    with pytest.raises(ConfigError, match=r"not train with PyTorch.* trusted=module:function"):
        run(small_app(), **KEYS)


def test_a_graph_that_is_given_is_refused_too():
    config = make_config({"app": small_app(TORCH), "b": 1} | KEYS)
    with pytest.raises(ConfigError, match=r"no graph or real device.* trusted=module:function"):
        make_plan(config, nx.complete_graph(4))


def test_more_samples_than_the_clients_have_are_refused():
    with pytest.raises(ConfigError, match="only 96 samples"):
        loaded(trusted=97)
