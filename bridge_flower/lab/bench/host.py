"""The parts of a round on one host, and a round beside the loop that one would write first."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from flwr.server.strategy.aggregate import aggregate_trimmed_avg

from bridge_flower.algorithms.base import StepArguments, screened
from bridge_flower.algorithms.bridge import Bridge
from bridge_flower.common import Clock, Vector
from bridge_flower.common.layout import Layout
from bridge_flower.defences.base import Setting
from bridge_flower.defences.inbox import Inbox, share_distances
from bridge_flower.defences.robust import as_defence
from bridge_flower.lab.bench.timing import OURS, Contests, Cost, host_of, later_rounds, race, timed
from bridge_flower.rules import Robust, Rule, TrimmedMean
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.tasks.kinds.builtin import BuiltinTask

_ROUNDS, _FIRST_ROUNDS, _TIMED_ROUNDS = 300, 4, 16


def bench_host(data: dict[str, Any], repeats: int) -> Contests:
    for algorithm, b in (("bridge-t", 2), ("bridge-t", 4), ("bridge-b", 2)):
        plan = make_plan(make_config(data, {"algorithm": algorithm, "b": b, "byzantine": b}))
        yield f"{algorithm}, b={b}", parts_of_a_round(plan, _ROUNDS)
    plan = make_plan(make_config(data))
    host = plan.host(plan.nodes)
    models = [plan.task.initial() for _ in plan.nodes]
    rivals = {OURS: partial(host.step, {}), "torch and Flower": partial(_loop, plan, models)}
    yield "A bridge-t round", race(rivals, 5 * repeats)
    for model in ("linear", "mlp", "cnn"):
        hosts = {n: host_of(data, {"model": model, "algorithm": n}) for n in ("bridge-t", "robust")}
        steps = {name: partial(host.step, {}) for name, host in hosts.items()}
        yield f"A round of the {model} model", later_rounds(steps, _FIRST_ROUNDS, _TIMED_ROUNDS)
    screenings = {OURS: _screening(Robust(4)), "bridge-t": _screening(TrimmedMean(4))}
    yield "robust on 20 models of 4 MB", race(screenings, repeats)


def _screening(rule: Rule) -> Callable[[], object]:
    """Return a server's round on models of several arrays, with the memory of a round before."""
    defence, rng, rows = as_defence(rule), np.random.default_rng(0), np.arange(20)
    layout = Layout.of([(1000, 989), (1000,), (10, 999), (10,)])
    models = stack_of(layout.split(rng.standard_normal(layout.size, np.float32)) for _ in rows)
    inbox = Inbox(models.take(rows[:0]), models, rows, np.ones(len(rows)), rows[:0])
    memory, setting = defence.start(layout, len(rows)), Setting(Clock(), layout)
    memory |= defence.combine(memory, inbox, setting).memory
    return partial(defence.combine, memory, inbox, setting)


def parts_of_a_round(plan: Plan, rounds: int) -> dict[str, Cost]:
    """Return medians over a run. Each round is done in parts, which are thrown away, then whole."""
    host, seconds = plan.host(plan.nodes), defaultdict(list)
    host.step({})
    defence, steps = cast(Bridge, host.stepper.algorithm).defence, list[StepArguments]()

    def deliver() -> None:
        steps.extend(host.channel.deliver(host, {}))

    def screening() -> None:
        share_distances([inbox for _, inbox, _ in steps])
        screened(defence, steps)

    def gradients() -> None:
        for state, _, context in steps:
            context.objective.gradient(state["w"])

    for _ in range(rounds):
        seconds["sending, validating, inboxes"].append(timed(deliver))
        seconds["screening"].append(timed(screening))
        seconds["gradients"].append(timed(gradients))
        steps.clear()
        seconds["the whole round"].append(timed(partial(host.step, {})))
    first = {"gradients": seconds["gradients"]}
    return {name: Cost(statistics.median(times)) for name, times in (first | seconds).items()}


def _loop(plan: Plan, models: list[Vector]) -> None:
    """Step each node in turn. Flower's rule has no own vector, so it ranks that too."""
    task, config, later = cast(BuiltinTask, plan.task).trainer, plan.config, []
    for node, neighbourhood in enumerate(plan.topology.neighbourhoods):
        heard = [([models[sender]], 1) for sender in [*neighbourhood.senders, node]]
        [y] = aggregate_trimmed_avg(heard, (config.b + 0.5) / len(heard))
        x, labels = map(torch.from_numpy, task.data.train.take(task.rows(node, 0)))
        w, classes = torch.tensor(models[node], requires_grad=True), task.data.classes
        scores = x.flatten(1) @ w[:-classes].view(classes, -1).T + w[-classes:]
        signs = 2 * torch.nn.functional.one_hot(labels, classes) - 1
        loss = (1 - signs * scores).clamp(min=0).square().sum(dim=1).mean()
        gradient = torch.autograd.grad(loss, w)[0].numpy() + config.weight_decay * models[node]
        later.append(y - plan.rate(0) * gradient)
    models[:] = later
