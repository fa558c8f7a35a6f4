from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from digits_pytorch.task import Data, accuracy, digits, fit, network

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    net, data = load(message, context, test=False)
    fit(net, data)
    metrics = MetricRecord({"num-examples": len(data[1])})
    content = RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    net, data = load(message, context, test=True)
    metrics = MetricRecord({"accuracy": accuracy(net, data), "num-examples": len(data[1])})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def load(message: Message, context: Context, test: bool) -> tuple[nn.Module, Data]:
    net, node = network(), context.node_config
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return net, digits(test, node["partition-id"], node["num-partitions"])
