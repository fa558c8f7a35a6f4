"""The plan of a run whose task is a user's own Flower app."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from bridge_flower.algorithms.objective import Objective
from bridge_flower.algorithms.optimiser import Optimiser
from bridge_flower.algorithms.star import (
    TO_SERVER,
    ServerStrategy,
    least_clients,
    screens,
    server_rule,
)
from bridge_flower.algorithms.training import LocalTraining
from bridge_flower.attacks.base import Poison, Query
from bridge_flower.common import Clock, ConfigError, State, Vector
from bridge_flower.rules import Median
from bridge_flower.runtime.channels.base import Participants
from bridge_flower.runtime.config.values import app_config_in
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.init_model import ModelParts
from bridge_flower.runtime.planning.plan import ModuleParts, Plan, Scores
from bridge_flower.runtime.snapshot import Snapshot
from bridge_flower.tasks.app.hook import poisoning
from bridge_flower.tasks.app.other_records import OtherRecords
from bridge_flower.tasks.app.privacy import refuse_central_noise, within_reach
from bridge_flower.tasks.app.project import Project
from bridge_flower.tasks.app.scores import (
    SERVER,
    Metrics,
    accuracy_in,
    choose_metric,
    defined,
    has_no_samples,
    loss_name,
    numbers,
)
from bridge_flower.tasks.app.server import is_users
from bridge_flower.tasks.app.task import AppTask, Device, NodeTraining
from bridge_flower.tasks.app.without_server import check_needs_no_server
from bridge_flower.topology.graph import Topology


@dataclass(kw_only=True)
class _AppsHost(Host):
    app: AppTask

    def restore(self, snapshot: Snapshot) -> None:
        """In a checkpoint of an earlier release, the vectors lack any complex arrays."""
        super().restore(snapshot)
        for node, state in list(self.states.items()):
            if len(state["w"]) != len(self.app.layout):
                self.start(node, self.app.with_complex(state))
                self.states[node] |= {name: state[name] for name in self.app.start(False)}


@dataclass(frozen=True)
class AppPlan(Plan):
    loaded_app: AppTask | None = None
    """The app, where it has settled the config."""
    node_config: Mapping[str, Any] | None = None
    """On a device, the `context.node_config` of its one node."""

    @cached_property
    def project(self) -> Project:
        return Project.read(Path(self.config.app), app_config_in(self.config.app_config))

    @cached_property
    def app(self) -> AppTask:
        """Imported at first use, so that a sweep can list its cells without running it."""
        if self.loaded_app:
            return self.loaded_app
        config = self.config
        device = Device(self.nodes[0], self.node_config or {}) if self.on_device else None
        nodes = max(config.nodes, device.node + 1 if device else 0)
        others = None
        if self.server is not None:
            # An algorithm that is no rule needs a model of its own to judge by.
            rule = server_rule(self.algorithm) or Median() if screens(self.algorithm) else None
            others = OtherRecords(self.adversary, self.server, rule)
        return AppTask(self.project, nodes, config.seed, others, device)

    def with_node_config(self, node_config: Mapping[str, Any]) -> Self:
        """Nodes beyond those of the config take the founders' partitions in turn."""
        [node], founders = self.nodes, self.config.nodes
        usual = {"partition-id": node % founders, "num-partitions": founders}
        return replace(self, node_config=usual | dict(node_config))

    def with_members(self, topology: Topology) -> Self:
        """The app's files may have changed since it was loaded, so they are not read again."""
        moved = replace(self, topology=topology)
        vars(moved).update(project=self.project, _digest=self._digest, fitted=self.fitted)
        return moved

    def host(self, nodes: Iterable[int], snapshot: Snapshot | None = None) -> Host:
        host = _AppsHost(**vars(super().host(nodes)), app=self.app)
        if snapshot:
            host.restore(snapshot)
        return host

    def with_data(self) -> Self:
        """Load the app, and settle `rounds` and `metric` by it."""
        config, app = self.config, self.app
        warnings = self.warnings + self._check_strategy()
        names = self._names_at_clients()
        if config.metric.removeprefix("-") not in names:
            with app.server.unchanged():
                insist = bool(config.metric) or not names
                names += numbers(app.server.evaluate(0, dict(app.server.arrays), insist), SERVER)
        settled: dict[str, Any] = {"metric": choose_metric(config.metric, names)}
        if "rounds" not in config.model_fields_set:
            settled["rounds"] = app.server.rounds
        config = config.model_copy(update=settled)
        return replace(self, config=config, warnings=warnings, loaded_app=app)

    @property
    def metric(self) -> str:
        return self.config.metric

    def rate(self, round: int) -> float:
        return 1.0  # the app has its own, and no algorithm that runs it asks for this

    def objective(self, node: int, round: int) -> Objective:
        attack = self.adversary.attack_of(node, round)
        poison = attack if isinstance(attack, Poison) else None
        on_star = self.server is not None
        mixed = self.algorithm.communicates and not on_star
        return NodeTraining(self.app, node, round, poison, on_star, mixed)

    def attackers_gradient(self, query: Query) -> Vector:
        """An app gives no gradients, so minus a step of its training stands in for one.

        For the honest loss, that is the honest neighbours' mean step. It began at the server's
        model, or on a graph near the one that the receiver last trained from. For a poisoned loss,
        the attacker trains on its own samples.
        """
        if not query.poison:
            return query.state["start" if self.server is None else "w"] - query.w
        app, fresh = self.app, self.app.start(is_server=False)
        if self.server is None:
            app.sample(query.round, None)
        with poisoning(query.poison):
            model = app.model_of(fresh, query.w)
            return query.w - app.trial_training(query.attacker, query.round, fresh, model)["w"]

    def evaluate(self, states: Mapping[int, State], round: int) -> Scores:
        """Every honest node evaluates its own model, or on a star the server's.

        A node without the score has NaN for its accuracy, and one without a loss has no entry.
        """
        diverged = [n for n, state in states.items() if not np.isfinite(state["w"]).all()]
        found = self._metrics(states, round, skipped=diverged)
        losses, accuracies, nodes = [], [], []
        for node in self._clients(states):
            nodes.append(metrics := found.get(node, {self.metric.removeprefix("-"): math.nan}))
            accuracies.append(accuracy_in(metrics, self.metric))
            if node not in found:
                losses.append(math.nan)
            elif name := loss_name(self.metric, metrics):
                losses.append(metrics[name])
        return Scores(np.array(losses, float), np.array(accuracies, float), nodes)

    def evaluate_own(self, state: State, round: int) -> Scores:
        scores = self.evaluate({self.nodes[0]: state}, round)
        return scores._replace(losses=np.array([scores.losses.sum()]))  # 0 if it has none

    def backdoor_success(self, attack: Poison, states: Mapping[int, State]) -> float | None:
        """It is the app's own accuracy on samples that have the trigger and the target's label."""
        if not all(np.isfinite(states[node]["w"]).all() for node in self.reported(states)):
            return None
        rates = []
        for node in self._clients(states):
            own = {n: states[n] for n in (node, self.server) if n is not None}
            with poisoning(attack, measuring=True) as use:
                metrics = self._metrics(own, self.config.rounds, only_chosen=True)[node]
            rates += [accuracy_in(metrics, self.metric)] * bool(use.usable_calls)
        rates = [rate for rate in rates if not math.isnan(rate)]
        return float(np.mean(rates)) if rates else None

    def module_parts(
        self, models: Mapping[int, Vector], snapshot: Callable[[], Snapshot]
    ) -> ModuleParts:
        layout, states = self.app.layout, snapshot().states
        buffers = {node: layout.buffers(self.app.model_of(states[node])) for node in models}
        untrained = [(n, {k: array.numpy() for k, array in b.items()}) for n, b in buffers.items()]
        return ModuleParts({}, layout.shapes, untrained)

    @property
    def legend(self) -> dict[str, Any]:
        return {"app": self.project.name}

    @property
    def _task_identity(self) -> dict[str, Any]:
        # `rounds` is here even at its default, which would otherwise stand for the app's own.
        return {"rounds": self.config.rounds, "app's code and config": self._digest}

    @cached_property
    def _digest(self) -> str:
        return self.project.digest()

    def _untrained(self) -> Vector:
        return self.app.initial()

    def _parts(self) -> ModelParts:
        shapes = self.app.layout.shapes
        return ModelParts(list(map(tuple, shapes.values())), list(shapes), {})

    def _describe_task(self) -> str:
        return f"the app {self.project.name}"

    def _optimiser(self) -> Optimiser:
        attacks = filter(None, self.adversary.attacks)
        needed = any(isinstance(attack, Poison) or attack.needs_start for attack in attacks)
        return LocalTraining(keeps_start=needed or self.adversary.is_white_box)

    def _server_strategy(self) -> ServerStrategy | None:
        return self.app.aggregate

    def _task_state(self, node: int) -> State:
        if node == self.server and self.config.init_model:
            return self.app.start_server_from(self.initial())
        return self.app.start(is_server=node == self.server)

    def _participants(self, states: Mapping[int, State], clock: Clock) -> Participants:
        """A node that the app's strategy does not sample sits the round out."""
        if self.server is None:
            if clock.exchange >= self.algorithm.exchanges(clock.round):  # a consensus step
                return Participants()
            return Participants(steppers=set(self.app.sample(clock.round, None)))
        if clock.exchange != TO_SERVER:
            self.app.note_contexts(states)
        sample = set(self.app.sample(clock.round, states[self.server]))
        if clock.exchange != TO_SERVER:
            if len(sample) < (least := least_clients(self.algorithm)) and not clock.round:
                raise ConfigError(
                    f"The app's strategy samples {len(sample)} of the {self.config.nodes} nodes, "
                    f"and {self.config.algorithm} with b={self.config.b} needs {least}. Raise "
                    "nodes, or lower b."
                )
            return Participants(steppers=sample)
        self.app.collect(clock.round, states)
        return Participants(steppers=[self.server], senders=sample)

    def _names_at_clients(self) -> list[str]:
        """Return the names of the metrics of the first node that has test samples."""
        for node in self.nodes[: self.config.nodes]:
            if not has_no_samples(metrics := self._first_metrics(node), self.app.server.count_key):
                return list(metrics)
        # A device may be the only one without any.
        return [*metrics, self.config.metric.removeprefix("-")] if self.on_device else []

    @cached_property
    def _first_metrics(self) -> Callable[[int], Metrics]:
        return cache(self.app.first_metrics)

    def _clients(self, states: Mapping[int, State]) -> list[int]:
        if self.on_device:  # a Byzantine device measures its own model
            return list(states)
        return [n for n in states if n != self.server and n not in self.adversary.faulty]

    def _metrics(
        self,
        states: Mapping[int, State],
        round: int,
        skipped: list[int] | None = None,
        only_chosen: bool = False,
    ) -> dict[int, Metrics]:
        """Return the scores that each honest client has, unless its model is `skipped`."""
        app, clients = self.app, self._clients(states)
        owners = {node: node if self.server is None else self.server for node in clients}
        usable = {node: owner for node, owner in owners.items() if owner not in (skipped or [])}
        models = {owner: app.model_of(states[owner]) for owner in set(usable.values())}
        name, count = self.metric.removeprefix("-"), app.server.count_key
        on_server = name.startswith(SERVER)
        own, central = dict.fromkeys(usable, Metrics()), dict.fromkeys(models, Metrics())
        with app.server.unchanged():  # or the result would depend on `eval-every`
            if not (only_chosen and on_server):
                own = app.evaluate(round, states, {n: models[o] for n, o in usable.items()})
            # On a graph `evaluate_fn` runs once for each node, so it does only if it is needed.
            if on_server or not (only_chosen or self.server is None):
                for owner, model in models.items():
                    central[owner] = numbers(app.server.evaluate(round, model, on_server), SERVER)
        found = {}
        for node, owner in usable.items():
            excused = not on_server and has_no_samples(own[node], count)
            if name not in own[node] | central[owner] and not excused:
                raise ConfigError(
                    f"The app reported no {name!r} at node {node} in round {round}. Where a node "
                    "has no such score, report NaN."
                )
            at_first = partial(self._first_metrics, node)
            found[node] = defined(own[node], count, at_first) | central[owner]
        return found

    def _check_strategy(self) -> list[str]:
        """Refuse what cannot be run, and warn of each part of the strategy that is left out."""
        server, warnings = self.app.server, []
        kinds = [type(strategy) for strategy in server.strategies]
        names = [kind.__name__ for outer in kinds for kind in outer.__mro__]
        if "Decentralised" in names:
            raise ConfigError(
                "The app already has a decentralised strategy. Give the app as it was with its "
                "FedAvg, and choose the defence with algorithm=NAME."
            )
        if self.server is None or screens(self.algorithm):
            refuse_central_noise(within_reach(server.strategy))
        heard = self.server is not None and server.hears_evaluations
        uncalled = ["start"] + ["aggregate_evaluate"] * (not heard)
        for kind in kinds:
            own = [method for method in uncalled if is_users(getattr(kind, method, is_users))]
            warnings += [f"{kind.__name__}.{method} is not called here." for method in own]
        if self.server is None:
            check_needs_no_server(self.app, self.nodes[0])
        innermost = kinds[-1]
        aggregate = getattr(innermost, "aggregate_train", None) or innermost.aggregate_fit
        if self.server is None and not aggregate.__qualname__.startswith("FedAvg."):
            warnings.append(
                f"A graph has no server, so {innermost.__name__} only configures the rounds. "
                "Use topology=server to keep its aggregation."
            )
        return warnings
