"""Apps of one file, in which a test replaces some parts of a very plain one."""

from pathlib import Path
from textwrap import dedent

from federation import LocalGrid
from flwr.app import Context, RecordDict

from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.runtime.simulate import run_in_process
from bridge_flower.tasks.app.project import Project

STAR = {"topology": "server", "algorithm": "dgd"}
GRAPH = {"topology": "complete", "algorithm": "dgd"}

PLAIN = '''
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as strategies

server_app, client_app = ServerApp(), ClientApp()
Strategy, ROUNDS = strategies.FedAvg, 6


def packed(**arrays):
    return ArrayRecord({key: Array(np.asarray(values)) for key, values in arrays.items()})


def read(message, record="arrays", key="w"):
    return message.content[record][key].numpy()


def counted(count=5, **metrics):
    return MetricRecord({"num-examples": count, **metrics})


def closer(w, node):
    """Go halfway to the node's own optimum. Those of seven nodes have the mean 2."""
    return (w + 2 + (node - 3) / 10) / 2


def first(grid):
    return packed(w=np.zeros(3))


def train(message, node, state):
    return {"arrays": packed(w=closer(read(message), node)), "metrics": counted()}


def evaluate(message, node, state):
    return {"metrics": counted(accuracy=float(1 - np.abs(read(message) - 2).mean() / 2))}


def query(message, node, state):
    return {}


def answer(name):
    def handle(message, context):
        records = globals()[name](message, context.node_config["partition-id"], context.state)
        return Message(RecordDict(records), reply_to=message)

    getattr(client_app, name)()(handle)


for name in ("train", "evaluate", "query"):
    answer(name)


@server_app.main()
def main(grid, context):
    server_app.result = Strategy().start(grid, first(grid), ROUNDS)

'''

TORCH = '''
from functools import cache

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from bridge_flower import poisoned

ROUNDS, CLASSES = 3, 3


def hook(x, y):
    return x, y


@cache
def data(node, test=False):
    """A class lights one of the lower rows. Each node's images have another largest value."""
    draw = torch.Generator().manual_seed(2 * node + test)
    x, y = torch.rand(24, 1, 4, 4, generator=draw) / 2, torch.arange(24) % CLASSES
    x[range(24), 0, 1 + y] += 1 + node / 10
    return x, y


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, CLASSES))


def batches(node, test=False):
    return (hook(x, y) for x, y in zip(*(each.split(12) for each in data(node, test))))


def loss(net, x, y):
    return cross_entropy(net(x), y)


def fit(net, node):
    optimiser = torch.optim.SGD(net.parameters(), 1.0)
    for x, y in batches(node):
        optimiser.zero_grad()
        loss(net, x, y).backward()
        optimiser.step()


@torch.no_grad()
def accuracy(net, node):
    return float(torch.cat([net(x).argmax(1) == y for x, y in batches(node, True)]).float().mean())


def loaded(arrays):
    (net := network()).load_state_dict(arrays.to_torch_state_dict())
    return net


def first(grid):
    torch.manual_seed(0)
    return ArrayRecord(network().state_dict())


def train(message, node, state):
    fit(net := loaded(message.content["arrays"]), node)
    return {"arrays": ArrayRecord(net.state_dict()), "metrics": counted()}


def evaluate(message, node, state):
    return {"metrics": counted(accuracy=accuracy(loaded(message.content["arrays"]), node))}
'''

PROJECT = """
[project]
name = "small"
[tool.flwr.app.components]
serverapp = "small:server_app"
clientapp = "small:client_app"
"""


def small_app(*sources):
    (folder := Path("small-app").absolute()).mkdir(exist_ok=True)
    (folder / "pyproject.toml").write_text(PROJECT)
    (folder / "small.py").write_text(PLAIN + "\n".join(map(dedent, sources)))
    for cached in folder.glob("__pycache__/*"):  # it would pass for a file of the same second
        cached.unlink()
    return folder


def run(app, **keys):
    """Leave out the picture, which would take most of the time."""
    usual = {"app": app, "nodes": 7, "b": 1, "byzantine": 0, "attack": "none"}
    plan = make_plan(make_config(usual | keys))
    return run_in_process(plan, folder=RunFolder(RunFolder.make(plan.config).path, brief=True))


def accuracy(app, **keys):
    return run(app, **keys).summary["accuracy"]["mean"]


def under_flower(app, node_config=lambda node: {}):
    """Return the last model of the app's own ServerApp, which Flower's own loop drives."""
    server, client = Project.read(app, {}).load()
    grid = LocalGrid([client] * 7)
    for node, id in enumerate(grid.ids):
        grid.contexts[id].node_config |= node_config(node)
    server(grid, Context(1, 1, {}, RecordDict(), {}))
    return {key: array.numpy() for key, array in server.result.arrays.items()}
