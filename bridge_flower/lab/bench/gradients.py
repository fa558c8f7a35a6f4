"""A host's gradients for torch models, beside the other way to take them."""

from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from bridge_flower.lab.bench.timing import OURS, Contests, race
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.tasks.kinds.builtin import BuiltinTask
from bridge_flower.tasks.models.cnn import CHANNELS, HIDDEN
from bridge_flower.tasks.torch_task import TorchTask


def _mlp(*between: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), *between, nn.ReLU(), nn.Linear(32, 10))


mlp = TorchTask(lambda: _mlp())
regularised = TorchTask(lambda: _mlp(nn.BatchNorm1d(32), nn.Dropout(0.2)))


def bench_gradients(data: dict[str, Any], repeats: int) -> Contests:
    for name, title in (("mlp", "784-32-10"), ("regularised", "the same with BatchNorm, dropout")):
        keys = data | {"task": f"{__name__}:{name}"}
        hosts = {OURS: _host(keys, batched=True), "torch, node by node": _host(keys, batched=False)}
        rivals = {label: partial(host.step, {}) for label, host in hosts.items()}
        yield f"A round of a module, {title}", race(rivals, 10 * repeats)
    plan = make_plan(make_config(data, {"model": "cnn"}))
    trainer = cast(BuiltinTask, plan.task).trainer
    rows = np.concatenate([trainer.rows(node, 0) for node in plan.nodes])
    x, y = map(torch.from_numpy, trainer.data.train.take(rows))
    rivals = {
        OURS: partial(_gradients, plan),
        "torch, one pass": partial(_one_pass, _cnn(), x, y),
        "torch, channels last": partial(
            _one_pass, _cnn(), x.to(memory_format=torch.channels_last), y
        ),
    }
    yield f"The CNN's gradients on {len(rows):,} samples", race(rivals, repeats)


def _host(keys: dict[str, Any], batched: bool) -> Host:
    plan = make_plan(make_config(keys))
    task: Any = plan.task
    task.trainer.batcher.applies = batched
    return plan.host(plan.nodes)


def _gradients(plan: Plan) -> None:
    w = plan.initial()
    for node in plan.nodes:
        plan.task.objective(node, 0).gradient(w)


def _cnn() -> nn.Module:
    layers = list[nn.Module]()
    for channels in zip((1, *CHANNELS), CHANNELS, strict=False):
        layers += nn.Conv2d(*channels, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()
    dense = nn.Linear(CHANNELS[-1] * 7 * 7, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 10)
    return nn.Sequential(*layers, nn.Flatten(), *dense)


def _one_pass(module: nn.Module, x: torch.Tensor, y: torch.Tensor) -> None:
    torch.autograd.grad(nn.functional.cross_entropy(module(x), y), [*module.parameters()])
