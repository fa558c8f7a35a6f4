import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvgM

server, client = ServerApp(), ClientApp()


@server.main()
def main(grid, context):
    FedAvgM(server_momentum=0.3).start(grid, ArrayRecord([np.zeros(4)]), num_rounds=6)


@client.train()
def train(message, context):
    [w] = message.content["arrays"].to_numpy_ndarrays()
    velocity = context.state["velocity"]["0"].numpy() if "velocity" in context.state else 0
    velocity = 0.2 * velocity + w - np.random.normal(1, 0.05, 4)
    context.state["velocity"] = ArrayRecord([velocity])
    metrics = MetricRecord({"num-examples": 10})
    content = RecordDict({"arrays": ArrayRecord([w - 0.4 * velocity]), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message, context):
    [w] = message.content["arrays"].to_numpy_ndarrays()
    metrics = MetricRecord({"accuracy": float(np.exp(-abs(w - 1).mean())), "num-examples": 10})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
