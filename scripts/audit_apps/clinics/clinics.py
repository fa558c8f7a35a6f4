"""It reports only a loss."""

from functools import cache

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAdam
from sklearn.datasets import load_diabetes

client, server = ClientApp(), ServerApp()


@cache
def records(node, nodes, test):
    x, y = load_diabetes(return_X_y=True)
    rows = np.array_split(np.argsort(x[:, 0], kind="stable"), nodes)[node]
    rows = rows[(np.arange(len(rows)) % 3 == 0) == test]
    return x[rows] / x.std(axis=0), y[rows] / 100


def load(message, context, test):
    node = context.node_config
    weight, bias = message.content["arrays"].to_numpy_ndarrays()
    return weight, bias, *records(node["partition-id"], node["num-partitions"], test)


@client.train()
def train(message, context):
    weight, bias, x, y = load(message, context, test=False)
    for _ in range(3):
        error = x @ weight[0] + bias - y
        weight, bias = weight - 0.05 * error @ x / len(y), bias - 0.05 * error.mean()
    counted = MetricRecord({"num-examples": len(y)})
    content = RecordDict({"arrays": ArrayRecord([weight, bias]), "metrics": counted})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message, context):
    weight, bias, x, y = load(message, context, test=True)
    scores = {"loss": float(np.mean((x @ weight[0] + bias - y) ** 2)), "num-examples": len(y)}
    return Message(RecordDict({"metrics": MetricRecord(scores)}), reply_to=message)


@server.main()
def main(grid, context):
    strategy = FedAdam(fraction_train=0.8, eta=0.2)
    zeros = ArrayRecord([np.zeros((1, 10)), np.zeros(1)])
    strategy.start(grid, zeros, context.run_config["rounds"])
