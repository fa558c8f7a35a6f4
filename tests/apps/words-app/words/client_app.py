"""Tells a word's class from its row of an embedding. Each site has one word of its own, which is
so rare that it is in no test sample."""

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

CLASSES, COMMON, WORDS = 4, 20, 40
app = ClientApp()


@app.train()
def train(message, context):
    site, table = context.node_config["partition-id"], message.content["arrays"]["table"].numpy()
    common = np.random.default_rng(site).integers(COMMON, size=200)
    words = np.append(common, [COMMON + site] * 2)
    for _ in range(2 + site % 2):
        error = np.exp(table[words] - table[words].max(axis=1, keepdims=True))
        error = error / error.sum(axis=1, keepdims=True) - np.eye(CLASSES)[words % CLASSES]
        table = table * (1 - context.run_config["decay"])
        np.subtract.at(table, words, 10 * error / len(words))
    arrays, metrics = ArrayRecord({"table": Array(table)}), MetricRecord({"num-examples": 202})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    guesses = message.content["arrays"]["table"].numpy()[:COMMON].argmax(axis=1)
    accuracy = float(np.mean(guesses == np.arange(COMMON) % CLASSES))
    metrics = MetricRecord({"accuracy": accuracy, "num-examples": COMMON})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
