"""Apps of one file, in which a test replaces some parts of a very plain one."""

import warnings
from pathlib import Path
from textwrap import dedent

from federation import LocalGrid
from flwr.app import Context, RecordDict

from bridge_flower import simulate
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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return simulate(**{"app": app, "nodes": 7, "b": 1, "byzantine": 0, "attack": "none"} | keys)


def accuracy(app, **keys):
    return run(app, **keys).summary["accuracy"]["mean"]


def under_flower(app, mods=lambda client: client):
    """Return the last model of the app's own ServerApp, which Flower's own loop drives."""
    server, client = Project.read(app, {}).load()
    server(LocalGrid([mods(client)] * 7), Context(1, 1, {}, RecordDict(), {}))
    return {key: array.numpy() for key, array in server.result.arrays.items()}
