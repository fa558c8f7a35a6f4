import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from digits_pytorch.task import accuracy, digits, network

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    torch.manual_seed(0)
    initial = ArrayRecord(network().state_dict())
    strategy = FedAvg()
    result = strategy.start(grid, initial, context.run_config["rounds"], evaluate_fn=score)
    print(f"Test accuracy: {score(0, result.arrays)['accuracy']:.1%}")


def score(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    net = network()
    net.load_state_dict(arrays.to_torch_state_dict())
    return MetricRecord({"accuracy": accuracy(net, digits(test=True))})
