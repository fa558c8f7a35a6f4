from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from adam_mlp.task import network

app = ServerApp()


@app.main()
def main(grid, context):
    initial, config = ArrayRecord(network().state_dict()), context.run_config
    FedAvg(config["fraction-train"]).start(grid, initial, config["num-server-rounds"])
