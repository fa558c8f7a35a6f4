import numpy as np
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from digits_sklearn.task import classifier, digits

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    zeros = ArrayRecord([np.zeros((10, 64)), np.zeros(10)])
    strategy = FedAvg()
    result = strategy.start(grid, zeros, context.run_config["rounds"], evaluate_fn=score)
    print(f"Test accuracy: {score(0, result.arrays)['accuracy']:.1%}")


def score(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    model = classifier(arrays.to_numpy_ndarrays())
    return MetricRecord({"accuracy": model.score(*digits(test=True))})
