"""The rules on a GPU beside torch's own operations, and a round there beside one on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bridge_flower.common.gpu import CPU, download, open_gpu, upload
from bridge_flower.lab.bench.rules import random_vectors
from bridge_flower.lab.bench.timing import OURS, Contests, host_of, later_rounds, race
from bridge_flower.rules import Bulyan, Krum, Median, Rule, TrimmedMean
from bridge_flower.runtime.host import Host

_ROUNDS = 16
"""So many are left out, and then as many are timed. `robust` finds its axes once among those."""


def bench_rules(neighbours: int, parameters: int, b: int, repeats: int) -> Contests:
    """Torch is given its input stacked, which is its fastest. Only ours validates it."""
    gpu = open_gpu("cuda")
    own, *rows = (upload(vector, gpu) for vector in random_vectors(neighbours, parameters, b))
    stacked = torch.stack([*rows, own])

    def by_the_cpu(rule: Rule) -> Any:
        return upload(rule(download(own), map(download, rows)), gpu)

    for rule in (TrimmedMean(b), Median(b), Krum(b), Bulyan(b)):
        rivals: dict[str, Callable[[], Any]] = {
            OURS: partial(rule, own, rows),
            "torch's sort": lambda: stacked.sort(dim=0).values[0],
            "torch's median": lambda: stacked.median(dim=0).values,
            "by the CPU": partial(by_the_cpu, rule),
        }
        torch.testing.assert_close(rule(own, rows), by_the_cpu(rule))
        finished = {name: partial(_finish, rival) for name, rival in rivals.items()}
        yield type(rule).__name__, race(finished, repeats)


def bench_round(data: dict[str, Any]) -> Contests:
    for algorithm in ("bridge-t", "bridge-b", "robust"):
        keys = data | {"model": "cnn", "algorithm": algorithm}
        steps = {d: partial(_step, host_of(keys, {"device": d})) for d in ("cuda", CPU)}
        yield algorithm, later_rounds(steps, _ROUNDS, _ROUNDS)


def _step(host: Host) -> None:
    host.step({})
    float(next(iter(host.states.values()))["w"][0])  # waits for the device


def _finish(call: Callable[[], Tensor]) -> float:
    """Make a call, and wait for the device by reading a value."""
    return float(call()[0])
