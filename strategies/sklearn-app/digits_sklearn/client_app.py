from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from digits_sklearn.task import classifier, digits

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    x, y = digits(False, context.node_config["partition-id"], context.node_config["num-partitions"])
    model = classifier(message.content["arrays"].to_numpy_ndarrays()).partial_fit(x, y)
    arrays = ArrayRecord([model.coef_, model.intercept_])
    counts = MetricRecord({"num-examples": len(y)})
    return Message(RecordDict({"arrays": arrays, "metrics": counts}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    x, y = digits(True, context.node_config["partition-id"], context.node_config["num-partitions"])
    accuracy = classifier(message.content["arrays"].to_numpy_ndarrays()).score(x, y)
    scores = MetricRecord({"accuracy": accuracy, "num-examples": len(y)})
    return Message(RecordDict({"metrics": scores}), reply_to=message)
