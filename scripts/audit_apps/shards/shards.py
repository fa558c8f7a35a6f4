"""The server scores the model, on a test set with all the classes."""

from functools import cache

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits

client, server = ClientApp(), ServerApp()


@cache
def digits(node=None):
    """Return a node's images and labels, or those of the server's test set."""
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(1).permutation(len(y))
    rows = order[1400:] if node is None else order[:1400]
    if node is not None:
        rows = rows[(y[rows] - np.arange(1400) % 4) % 10 == node % 10]
    return x[rows] / 16, y[rows]


@client.train()
def train(message, context):
    weight, bias = message.content["arrays"].to_numpy_ndarrays()
    x, y = digits(context.node_config["partition-id"])
    for _ in range(4):
        logits = x @ weight.T + bias
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        error = odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[y]
        weight, bias = weight - error.T @ x / len(y), bias - error.mean(axis=0)
    counted = MetricRecord({"num-examples": len(y)})
    content = RecordDict({"arrays": ArrayRecord([weight, bias]), "metrics": counted})
    return Message(content, reply_to=message)


def score(round, arrays):
    (weight, bias), (x, y) = arrays.to_numpy_ndarrays(), digits()
    return MetricRecord({"accuracy": float(((x @ weight.T + bias).argmax(axis=1) == y).mean())})


@server.main()
def main(grid, context):
    zeros = ArrayRecord([np.zeros((10, 64)), np.zeros(10)])
    strategy = FedAvg(fraction_evaluate=0.0)
    strategy.start(grid, zeros, context.run_config["rounds"], evaluate_fn=score)
