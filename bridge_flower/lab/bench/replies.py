"""A server's aggregation of ResNet-18 replies, beside Flower's robust strategies."""

import logging
import time
from functools import partial

import numpy as np
from flwr.app import Array, ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedMedian, FedTrimmedAvg, Strategy

from bridge_flower.common import ConfigError
from bridge_flower.flower.dropin.server.screened import ScreenedFedAvg
from bridge_flower.lab.bench.timing import OURS, Contests, check_memory, race
from bridge_flower.rules import Median, TrimmedMean

_BYTES = 47_000_000


def bench_replies(replies: int, b: int, repeats: int) -> Contests:
    """Yield each rule's name, and the cost of `aggregate_train` from bytes to bytes."""
    if replies <= 2 * b:
        raise ConfigError(f"b={b} needs {2 * b + 1} replies; got {replies}.")
    check_memory(2 * replies * _BYTES)
    logging.getLogger("flwr").setLevel(logging.WARNING)
    models = _resnets(replies)
    for rule, flowers in (
        (TrimmedMean(b), FedTrimmedAvg(beta=min(b + 0.25, replies / 2) / replies)),
        (Median(b), FedMedian()),
    ):
        strategies = {OURS: ScreenedFedAvg(rule=rule), "Flower": flowers}
        rivals = {name: partial(_aggregate, s, models) for name, s in strategies.items()}
        yield type(rule).__name__, race(rivals, repeats)


def _resnets(count: int) -> list[dict[str, Array]]:
    from torchvision.models import resnet18

    rng = np.random.default_rng(0)
    layers = {key: tensor.numpy() for key, tensor in resnet18().state_dict().items()}
    return [
        {
            key: Array(rng.random(like.shape, np.float32) if like.dtype.kind == "f" else like)
            for key, like in layers.items()
        }
        for _ in range(count)
    ]


def _aggregate(strategy: Strategy, models: list[dict[str, Array]]) -> None:
    # Flower's strategies empty the records that they are given, so each call gets new ones.
    replies = []
    for node, model in enumerate(models):
        metrics = MetricRecord({"num-examples": 1})
        content = RecordDict({"arrays": ArrayRecord(model), "metrics": metrics})
        metadata = Metadata(1, "", node, 1, str(node), "", time.time(), 3600, "train")
        replies.append(Message(content=content, metadata=metadata))  # type: ignore[call-overload]
    arrays, _ = strategy.aggregate_train(1, replies)
    if arrays is None or arrays.keys() != models[0].keys():
        raise RuntimeError(f"{type(strategy).__name__} did not aggregate the replies")
