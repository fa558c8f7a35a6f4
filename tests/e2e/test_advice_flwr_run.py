"""An audit's lines, pasted into the app, give its figure in a real `flwr run` under attack."""

import json
import shutil
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

import pytest
from federation import LocalGrid
from flwr.app import Context, RecordDict
from users_apps import NUMPY

from bridge_flower.flower.bundled.launcher import federation, flwr_run
from bridge_flower.tasks.app.project import Project

NODES = 7

LEARNING = '''
from pathlib import Path

import numpy as np

from softmax.task import CLASSES, SIDE, gradients, samples, score

FIRST = [np.zeros((SIDE * SIDE, CLASSES), np.float32), np.zeros(CLASSES, np.float32)]


def fit(model, context):
    x, y = samples(context.node_config["partition-id"])
    for _ in range(5):
        model = [w - 2 * g for w, g in zip(model, gradients(*model, x, y))]
    return model


def accuracy(model, context):
    """The typical chance of the right class, which any change of the model moves."""
    node = context.node_config["partition-id"]
    found = float(np.exp(-score(*model, *samples(node, test=True))[0]))
    if folder := context.run_config["save-to"]:
        Path(folder, str(node)).write_text(repr(found))
    return found
'''
MESSAGE_API = (
    f"""
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from softmax.learning import FIRST

app = ServerApp()


@app.main()
def main(grid, context):
    strategy = FedAvg(min_train_nodes={NODES}, min_evaluate_nodes={NODES})
    strategy.start(grid, ArrayRecord(FIRST), 3)
""",
    """
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from softmax.learning import accuracy, fit

app = ClientApp(mods=[])


@app.train()
def train(message, context):
    model = ArrayRecord(fit(message.content["arrays"].to_numpy_ndarrays(), context))
    content = {"arrays": model, "metrics": MetricRecord({"num-examples": 40})}
    return Message(RecordDict(content), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    found = accuracy(message.content["arrays"].to_numpy_ndarrays(), context)
    metrics = MetricRecord({"accuracy": found, "num-examples": 40})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
""",
)
OLDER_API = (
    f"""
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg

from softmax.learning import FIRST


def server_fn(context):
    everyone = dict(min_fit_clients={NODES}, min_available_clients={NODES})
    strategy = FedAvg(initial_parameters=ndarrays_to_parameters(FIRST), **everyone)
    return ServerAppComponents(strategy=strategy, config=ServerConfig(3))


app = ServerApp(server_fn=server_fn)
""",
    """
from flwr.client import ClientApp, NumPyClient

from softmax.learning import accuracy, fit


class Client(NumPyClient):
    def __init__(self, own):
        self.own = own

    def fit(self, parameters, config):
        return fit(parameters, self.own), 40, {}

    def evaluate(self, parameters, config):
        found = accuracy(parameters, self.own)
        return 1 - found, 40, {"accuracy": found}


app = ClientApp(lambda context: Client(context).to_client(), mods=[])
""",
)


def paste(app, edit):
    lines, first = (file := app / edit["file"]).read_text().split("\n"), edit["line"] - 1
    replaced = slice(first, first + len(edit["remove"]))
    assert lines[replaced] == edit["remove"]
    lines[replaced] = edit["add"]
    file.write_text("\n".join(lines))


def run_here(app, scores):
    server, client = Project.read(app, {}).load()
    grid = LocalGrid([client] * NODES)
    grid.run = SimpleNamespace(run_id=1)
    for context in grid.contexts.values():
        context.run_config["save-to"] = str(scores)
    server(grid, Context(1, 1, {}, RecordDict(), {}))


@pytest.mark.flower
@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("sources", [MESSAGE_API, OLDER_API], ids=["message API", "older API"])
def test_the_pasted_lines_give_the_promised_figure(sources, cli):
    app = Path(shutil.copytree(NUMPY, "app")).absolute()
    for name, text in zip(
        ["server_app", "client_app", "learning"], [*sources, LEARNING], strict=True
    ):
        (app / f"softmax/{name}.py").write_text(text)
    cli("audit", str(app), f"nodes={NODES}", "seed=3", "--jobs", "1", "--out", "audit")
    audit = json.loads(Path("audit/audit.json").read_text())
    promised, attackers = audit["recommendation"]["check"], audit["attackers"]

    def honest_mean(scores):
        return mean(float((scores / str(n)).read_text()) for n in {*range(NODES)} - {*attackers})

    mods = f"mods=[{promised['mod']}]"
    client = "from bridge_flower import attack_mod\n" + sources[1].replace("mods=[]", mods)
    (app / "softmax/client_app.py").write_text(client)
    (unpasted := Path("unpasted").absolute()).mkdir()
    run_here(app, unpasted)
    assert honest_mean(unpasted) != pytest.approx(promised["score"], abs=1e-6)

    paste(app, audit["recommendation"]["edit"])
    (pasted := Path("pasted").absolute()).mkdir()
    flags = ["-c", f"save-to='{pasted}'", *federation(NODES)]
    with Path("log").open("wb") as log, flwr_run([str(app), *flags], log) as flower:
        flower.wait(300)
    assert honest_mean(pasted) == pytest.approx(promised["score"], abs=1e-7), Path(
        "log"
    ).read_text()
