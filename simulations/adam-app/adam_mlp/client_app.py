import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch.nn.functional import cross_entropy

from adam_mlp.task import CLASSES, network, scores, test_data, training_data
from bridge_flower import poisoned

app = ClientApp()


def received(message):
    net = network()
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return net


@app.train()
def train(message, context):
    net, config, node = received(message), context.run_config, context.node_config
    x, y = poisoned(*training_data(config, node["partition-id"], node["num-partitions"]), CLASSES)
    optimiser = torch.optim.Adam(net.parameters(), config["learning-rate"], fused=True)
    for rows in torch.randperm(len(y)).split(config["batch-size"]):
        optimiser.zero_grad()
        cross_entropy(net(x[rows]), y[rows]).backward()
        optimiser.step()
    metrics = MetricRecord({"num-examples": len(y)})
    content = RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message, context):
    x, y = poisoned(*test_data(context.run_config), CLASSES)
    metrics = MetricRecord(scores(message.content["arrays"], x, y) | {"num-examples": len(y)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
