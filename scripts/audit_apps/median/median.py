"""Its clients hold the same kind of data, so the median costs it little."""

from functools import cache

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedMedian
from scipy.special import expit
from sklearn.datasets import load_breast_cancer

client, server = ClientApp(), ServerApp()


@cache
def records(node, nodes, test):
    x, y = load_breast_cancer(return_X_y=True)
    order = np.random.default_rng(2).permutation(len(y))
    rows = (order[400:] if test else order[:400])[node::nodes]
    return ((x - x.mean(axis=0)) / x.std(axis=0))[rows], y[rows]


def load(message, context, test):
    node = context.node_config
    weight, bias = message.content["arrays"].to_numpy_ndarrays()
    return weight, bias, *records(node["partition-id"], node["num-partitions"], test)


@client.train()
def train(message, context):
    weight, bias, x, y = load(message, context, test=False)
    for rows in np.array_split(np.random.permutation(len(y)), 4):
        error = expit(x[rows] @ weight[0] + bias) - y[rows]
        weight, bias = weight - 0.1 * error @ x[rows] / len(rows), bias - 0.1 * error.mean()
    counted = MetricRecord({"num-examples": len(y)})
    content = RecordDict({"arrays": ArrayRecord([weight, bias]), "metrics": counted})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message, context):
    weight, bias, x, y = load(message, context, test=True)
    right = (x @ weight[0] + bias > 0) == y
    scores = MetricRecord({"accuracy": float(right.mean()), "num-examples": len(y)})
    return Message(RecordDict({"metrics": scores}), reply_to=message)


@server.main()
def main(grid, context):
    strategy = FedMedian()
    zeros = ArrayRecord([np.zeros((1, 30)), np.zeros(1)])
    strategy.start(grid, zeros, context.run_config["rounds"])
