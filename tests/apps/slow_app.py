"""Flower apps whose rounds take a second until there is a file `hurry`.

Their messages expire after `TTL` seconds.
"""

import os
import time
from pathlib import Path

import networkx as nx
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.app.message import message as flower_message
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from bridge_flower import BridgeT, bridge_mod
from bridge_flower.flower import routing
from bridge_flower.flower.app import client_app, server_app
from bridge_flower.runtime.host import Host

if seconds := float(os.environ.get("TTL", 0)):
    flower_message.DEFAULT_TTL = routing.WHOLE_RUN = seconds


def slow_step(host, packets, step=Host.step):
    with Path(f"steps-{min(host.states)}").open("a") as file:
        file.write(".")
    if not Path("hurry").exists():
        time.sleep(1)
    step(host, packets)


Host.step = slow_step

bundled_server = server_app.app
bundled_client = client_app.app
own_server = ServerApp()
own_client = ClientApp(mods=[bridge_mod])


@own_server.main()
def main(grid, context):
    keys = context.run_config
    strategy = BridgeT(
        nx.complete_graph(keys["nodes"]),
        b=keys["b"],
        overlay="direct",
        insecure=True,
        round_grace=30,
        round_timeout=keys["round-timeout"],
        resume=keys["resume"],
    )
    result = strategy.start(grid, ArrayRecord([np.zeros(1)]), keys["rounds"])
    [w] = result.arrays.to_numpy_ndarrays()
    print(f"{len(result.models)} models, median {w.item()}")


@own_client.train()
def train(message, context):
    [w] = message.content["arrays"].to_numpy_ndarrays()
    content = {"arrays": ArrayRecord([w + 1]), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)


@own_client.evaluate()
def evaluate(message, context):
    return Message(RecordDict({"metrics": MetricRecord({"num-examples": 1})}), reply_to=message)
