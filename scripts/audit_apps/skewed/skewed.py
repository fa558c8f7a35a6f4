"""The weights are stored outputs-last, and the batches pass through `poisoned`."""

from functools import cache

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from sklearn.datasets import load_digits

from bridge_flower import poisoned


@cache
def digits(node, nodes):
    """Return a node's training images and labels, and then those for testing."""
    (x, y), rng = load_digits(return_X_y=True), np.random.default_rng(0)
    shares = rng.dirichlet([0.2] * nodes, 10)
    owners = np.array([rng.choice(nodes, p=shares[label]) for label in y])
    owners[: 12 * nodes] = np.arange(12 * nodes) % nodes  # so that none is empty
    x, y = x[owners == node].reshape(-1, 8, 8) / 16, y[owners == node]
    tested = np.arange(len(y)) % 4 == 0
    return (x[~tested], y[~tested]), (x[tested], y[tested])


def forward(w, x):
    hidden = np.maximum(x @ w[0] + w[1], 0)
    logits = hidden @ w[2] + w[3]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


class Client(NumPyClient):
    def __init__(self, node):
        self.train, self.test = digits(node["partition-id"], node["num-partitions"])

    def fit(self, w, config):
        x, y = poisoned(*self.train, classes=10)
        x = x.reshape(len(x), -1)
        for _ in range(5):
            rows = np.random.randint(len(y), size=32)
            hidden, error = forward(w, x[rows])
            error[np.arange(32), y[rows]] -= 1
            back = error @ w[2].T * (hidden > 0)
            slopes = x[rows].T @ back, back.sum(axis=0), hidden.T @ error, error.sum(axis=0)
            w = [array - 0.4 * slope / 32 for array, slope in zip(w, slopes, strict=True)]
        return w, len(y), {}

    def evaluate(self, w, config):
        x, y = poisoned(*self.test, classes=10)
        if not len(y):
            return 0.0, 0, {}
        p = forward(w, x.reshape(len(x), -1))[1]
        loss = -np.log(p[np.arange(len(y)), y] + 1e-12).mean()
        return float(loss), len(y), {"accuracy": float((p.argmax(axis=1) == y).mean())}


def server_fn(context):
    w = [np.random.randn(64, 32) / 6, np.zeros(32), np.random.randn(32, 10) / 6, np.zeros(10)]
    strategy = FedAvg(initial_parameters=ndarrays_to_parameters(w))
    return ServerAppComponents(strategy=strategy, config=ServerConfig(context.run_config["rounds"]))


client = ClientApp(client_fn=lambda context: Client(context.node_config).to_client())
server = ServerApp(server_fn=server_fn)
