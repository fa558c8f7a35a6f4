"""DP-SGD by Opacus in your own Flower app, behind a server that screens.

The guarantee covers only the model, and not the counts and scores that you report. Whoever knows
the noise's seed can subtract it, and PyTorch's generator is not cryptographic, for which Opacus
has `secure_mode`. A SuperNode that restarts loses `context.state`, so keep the count of steps on
disk if that can happen.
"""

import secrets

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from opacus import PrivacyEngine

from bridge_flower import Screened, rules

NOISE = 2.0


def client_app(network, dataset):
    """`network()` makes your module, without BatchNorm, and `dataset(context)` its data."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        net, data = network(), dataset(context)
        net.load_state_dict(message.content["arrays"].to_torch_state_dict())
        secret = torch.Generator().manual_seed(secrets.randbits(63))
        engine = PrivacyEngine(accountant="rdp")
        private, optimiser, batches = engine.make_private(
            module=net,
            optimizer=torch.optim.SGD(net.parameters(), lr=0.5),
            data_loader=torch.utils.data.DataLoader(data, batch_size=35, generator=secret),
            noise_multiplier=NOISE,
            max_grad_norm=1.0,
            noise_generator=secret,
        )
        spent = context.state.setdefault("privacy", MetricRecord({"steps": 0}))
        for x, y in batches:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(private(x), y).backward()
            optimiser.step()
            spent["steps"] += 1
        engine.accountant.history = [(NOISE, batches.sample_rate, spent["steps"])]
        metrics = MetricRecord(
            {"num-examples": len(data), "epsilon": engine.get_epsilon(delta=1e-5)}
        )
        content = RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    return app


def budget(replies, weight_key):
    return MetricRecord({"max_epsilon": max(reply["metrics"]["epsilon"] for reply in replies)})


strategy = Screened(FedAvg(train_metrics_aggr_fn=budget), rules.Robust(b=2))
