import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from words.client_app import CLASSES, WORDS

app = ServerApp()


@app.main()
def main(grid, context):
    table = 0.01 * np.random.default_rng(0).standard_normal((WORDS, CLASSES), np.float32)
    strategy = FedAvg()
    initial = ArrayRecord({"table": Array(table)})
    strategy.start(grid, initial, context.run_config["num-server-rounds"])
