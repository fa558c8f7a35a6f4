"""A user's own Flower app, which trains and evaluates by its own code."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from bridge_flower.algorithms.consensus import APP_CONSENSUS_STEPS
from bridge_flower.algorithms.objective import Objective
from bridge_flower.algorithms.optimiser import Optimiser
from bridge_flower.algorithms.star import TO_SERVER, ServerStrategy, screens, server_screening
from bridge_flower.algorithms.training import LocalTraining
from bridge_flower.attacks.base import Poison, Query, WhiteBox
from bridge_flower.attacks.poison import trigger_version
from bridge_flower.common import AUTO, Clock, ConfigError, Participants, State, Vector
from bridge_flower.data.trusted import NEEDS_SERVER
from bridge_flower.server.draws import HOW_TO_DRAW
from bridge_flower.server.privacy import TO_SCREEN_A_SUM, refuse_central_noise, within_reach
from bridge_flower.server.sampling import Sample
from bridge_flower.server.screening import Outcome
from bridge_flower.server.strategies import is_screened, is_users
from bridge_flower.tasks.app.app import POISONERS, App, NodeTraining
from bridge_flower.tasks.app.flower_internals import read_node_config
from bridge_flower.tasks.app.node_config import numbered
from bridge_flower.tasks.app.project import THE_APPS_OWN, Project, app_config_in
from bridge_flower.tasks.app.scores import (
    SERVER,
    TRAIN,
    Metrics,
    accuracy_in,
    choose_metric,
    defined,
    has_no_samples,
    loss_name,
    numbers,
    prefix_of,
)
from bridge_flower.tasks.app.strategy.other_records import OtherRecords
from bridge_flower.tasks.app.strategy.secure import fewest_to_sum
from bridge_flower.tasks.app.trusted_samples import trust_clients_samples
from bridge_flower.tasks.app.without_server import check_needs_no_server
from bridge_flower.tasks.base import (
    BackdoorUntested,
    Job,
    Keys,
    Scores,
    Settled,
    States,
    Task,
    check_same_on_devices,
)
from bridge_flower.tasks.saved.init_model import read_init_model
from bridge_flower.tasks.saved.module_file import write_parts


class AppTask(Task):
    takes_gradients, finds_own_data, own_metrics = False, True, True

    @cached_property
    def project(self) -> Project:
        return Project.read(Path(self.config.app), app_config_in(self.config.app_config))

    @cached_property
    def app(self) -> App:
        if isinstance(self.code, App):
            return self.code
        config, device = self.config, self.device_node
        nodes, configs = max(config.nodes, (device or 0) + 1), self._node_configs
        if device is not None:  # those beyond the config's take the founders' partitions in turn
            usual = {"partition-id": device % config.nodes, "num-partitions": config.nodes}
            # It answers for any node, from its own data.
            configs = dict.fromkeys([None, *range(nodes)], usual | configs.get(device, {}))
        others = None
        if self.server is not None:
            others = OtherRecords(self.adversary, self.server, self.algorithm.on_star().defence)
        rounds = config.rounds if "rounds" in config.model_fields_set else None
        function = config.trusted if isinstance(config.trusted, str) else ""
        app = App(self.project, nodes, configs, config.seed, others, device, rounds, function)
        if others and screens(self.algorithm):
            app.server.screening = server_screening(self.algorithm)
        if config.trusted and not function:
            if not others:  # a graph that was given takes the place of topology=server
                raise ConfigError(f"trusted={config.trusted} cannot be honoured: {NEEDS_SERVER}.")
            trust_clients_samples(app, int(config.trusted), nodes, config.seed)
        return app

    @staticmethod
    def refused_keys(config: Keys) -> dict[str, str]:
        return dict.fromkeys(THE_APPS_OWN, "that is the app's own affair")

    def usual_keys(self) -> dict[str, object]:
        steps = APP_CONSENSUS_STEPS * self._mixes
        return {"consensus_steps": steps} if self.config.consensus_steps == AUTO else {}

    def settle(self) -> Settled:
        config, app, warnings = self.config, self.app, self._check_strategy()
        if config.trusted:
            app.check_trusted(self._own_nodes[0] if self.server is None else None)
        if self.device_node is None and not config.resume:
            app.refuse_left_files()
        names = self._names_at_clients(self._by_training)
        if attacks := self.adversary.poisons:
            app.rehearse(attacks, self._own_nodes)
        if self._metric_name not in names and not self._by_training:
            with app.server.unchanged():
                insist = bool(config.metric) or not names
                central = numbers(app.server.evaluate(0, dict(app.server.arrays), insist), SERVER)
            # An older evaluate_fn that only saves the model must still return a loss.
            names += central if config.metric or central != {f"{SERVER}loss": 0} else ()
        if not names:
            names = self._names_at_clients(of_training=True)
        settled: dict[str, Any] = {"metric": choose_metric(config.metric, names)}
        if "rounds" not in config.model_fields_set:
            settled["rounds"] = app.server.rounds
        return Settled(settled, warnings, code=app)

    def untrained(self) -> Vector:
        return self.app.initial()

    def first_state(self, node: int) -> State:
        if node == self.server and self.config.init_model:
            return self.app.start_server_from(self.initial()) | self._no_poisoners
        return self.app.start(is_server=node == self.server) | self._no_poisoners

    def completed(self, state: State) -> State:
        """A checkpoint of an earlier release lacks the poisoners, and any complex arrays."""
        if state and len(state["w"]) != len(self.app.layout):
            own = {key: state[key] for key in self.app.start(False)}
            state = {"w": self.app.with_complex(state)} | own
        return state and self._no_poisoners | state

    def objective(self, node: int, round: int) -> Objective:
        attack = self.adversary.attack_of(node, round)
        poison = (attack, self.adversary.place_of(node)) if isinstance(attack, Poison) else None
        return NodeTraining(self.app, node, round, poison, self.server is not None, self._mixes)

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
        with app.poisoning.training(query.poison):
            model = app.model_of(fresh, query.w)
            return query.w - app.trial_training(query.attacker, query.round, fresh, model)["w"]

    def optimiser(self) -> Optimiser:
        attacks = filter(None, self.adversary.attacks)
        needed = any(isinstance(attack, Poison) or attack.needs_start for attack in attacks)
        return LocalTraining(keeps_start=needed or self.adversary.is_white_box)

    def server_strategy(self) -> ServerStrategy | None:
        def aggregate(server: State, round: int, outcome: Outcome) -> State:
            changes = self.app.aggregate(server, round, outcome)
            if POISONERS in server:  # a white-box attacker has no training in which to note it
                heard, attack_of = outcome.heard.positions.tolist(), self.adversary.attack_of
                new = [node for node in heard if isinstance(attack_of(node, round), WhiteBox)]
                changes[POISONERS] = np.union1d(server[POISONERS], np.array(new, int))
            return changes

        return aggregate

    def server_sample(self) -> Callable[[], Sample | None] | None:
        return lambda: self.app.server.sample

    def participants(self, states: States, clock: Clock) -> Participants:
        """A node that the app's strategy does not sample sits the round out."""
        if self.server is None:
            if clock.exchange >= self.algorithm.exchanges(clock.round):  # a consensus step
                return Participants()
            return Participants(steppers=set(self.app.sample(clock.round, None)))
        if clock.exchange != TO_SERVER:
            self.app.note_contexts(states)
        sample = set(self.app.sample(clock.round, states[self.server]))
        if clock.exchange != TO_SERVER:
            self._check_sample(len(sample), clock.round)
            return Participants(steppers=sample)
        self.app.collect(clock.round, states)
        return Participants(steppers=[self.server], senders=sample)

    @property
    def needs_one_host(self) -> bool:
        return self.server is not None

    def evaluate(self, states: States, round: int) -> Scores:
        """Every honest node evaluates its own model, or on a star the server's.

        A node without the score has NaN for its accuracy, and one without a loss has no entry.
        """
        diverged = [n for n, state in states.items() if not np.isfinite(state["w"]).all()]
        found = self._metrics(states, round, skipped=diverged)
        losses, accuracies, nodes = [], [], []
        for node in self._clients(states):
            nodes.append(metrics := found.get(node, {self._metric_name: math.nan}))
            accuracies.append(accuracy_in(metrics, self.config.metric))
            if node not in found:
                losses.append(math.nan)
            elif name := loss_name(self.config.metric, metrics):
                losses.append(metrics[name])
        return Scores(np.array(losses, float), np.array(accuracies, float), nodes)

    def backdoor_success(self, attack: Poison, states: States, of: States | None = None) -> float:
        if self._by_training:
            raise BackdoorUntested(
                "The app is scored by its training, which cannot show a backdoor. Its success is "
                "measured in an evaluate function."
            )
        if not self._has_poisoned(attack, states):
            raise BackdoorUntested(
                "No attacker trained on a sample that it had changed. They may not have been "
                "sampled while they attacked, or have none of a class that the attack changes."
            )
        poisoning, of = self.app.poisoning, of or states
        if self.device_node is not None:
            check_same_on_devices(poisoning.fitted(attack))

        def score(node: int) -> float:
            own = {n: of[n] for n in (node, self.server) if n is not None}
            metrics = self._metrics(own, self.config.rounds, only_chosen=True)[node]
            return accuracy_in(metrics, self.config.metric)

        is_central = self.server is not None and self._metric_name.startswith(SERVER)
        nodes = self._clients(of)[: 1 if is_central else None]
        return poisoning.success(attack, [partial(score, n) for n in nodes], self.config.metric)

    @property
    def trusts_samples(self) -> bool:
        """Those of the app's own strategy count too, once it is loaded."""
        return super().trusts_samples or bool(self.code and self.app.own_trusted)

    def repair_job(self, node: int, states: States) -> Job[State]:
        return self.app.repair_job(None if node == self.server else node, states[node])

    def save(self, folder: Path, models: Mapping[int, Vector], states: States) -> None:
        layout = self.app.layout
        buffers = {self.names[n]: layout.buffers(self.app.model_of(states[n])) for n in models}
        untrained = [(n, {k: array.numpy() for k, array in b.items()}) for n, b in buffers.items()]
        write_parts(folder, {}, layout.parts, untrained)

    def read_model(self, path: Path) -> Vector:
        return read_init_model(path, self.untrained(), self.app.layout.parts)

    @property
    def legend(self) -> dict[str, Any]:
        return {"app": self.project.name}

    @cached_property
    def identity(self) -> dict[str, Any]:
        """It is kept, since the app's files may change after it was loaded."""
        # `rounds` is here even at its default, which would otherwise stand for the app's own.
        identity = {"rounds": self.config.rounds, "app's code and config": self.project.digest()}
        if self.config.node_config.endswith(".toml"):
            identity["node configs"] = sha256(repr(self._node_configs).encode()).hexdigest()[:16]
        fitted = self.adversary.backdoors if self.code and self.device_node is None else []
        return identity | trigger_version(self.app.poisoning.fitted(each) for each in fitted)

    def describe(self) -> str:
        return f"the app {self.project.name}"

    @cached_property
    def _node_configs(self) -> dict[int | None, dict[str, Any]]:
        text = self.node_config or self.config.node_config
        return {node: read_node_config(numbered(text, node)) for node in self._own_nodes if text}

    @property
    def _no_poisoners(self) -> State:
        return {POISONERS: np.zeros(0, int)} if self.adversary.backdoors else {}

    @property
    def _metric_name(self) -> str:
        return self.config.metric.removeprefix("-")

    @property
    def _by_training(self) -> bool:
        return self._metric_name.startswith(TRAIN)

    @property
    def _mixes(self) -> bool:
        """Whether the nodes are on a graph, and mix their models."""
        return self.algorithm.communicates and self.server is None

    @property
    def _own_nodes(self) -> Sequence[int]:
        return range(self.config.nodes) if self.device_node is None else [self.device_node]

    def _has_poisoned(self, backdoor: Poison, states: States) -> bool:
        """A device cannot know, and a run in which nobody attacks gives only the baseline."""
        if self.device_node is not None or not self.adversary.active:
            return True
        known = {int(node) for state in states.values() for node in state.get(POISONERS, ())}
        attacks = [*map(self.adversary.attack_of, known)]
        if self.server is None or self.adversary.links:  # these need not be sampled
            attacks += [each for each in self.adversary.attacks if isinstance(each, WhiteBox)]
        return any(attack and attack.backdoor == backdoor for attack in attacks)

    def _names_at_clients(self, of_training: bool) -> list[str]:
        """Return the names of the metrics of the first node that has samples."""
        for node in self._own_nodes:
            metrics = self._first_metrics(node, of_training)
            if not has_no_samples(metrics, self.app.server.count_key, TRAIN * of_training):
                return list(metrics)
        # A device may be the only one without any.
        return [*metrics, self._metric_name] if self.device_node is not None else []

    @cached_property
    def _first_metrics(self) -> Callable[[int, bool], Metrics]:
        return cache(self.app.first_metrics)

    def _clients(self, states: States) -> list[int]:
        if self.device_node is not None:  # a Byzantine device measures its own model
            return list(states)
        return [n for n in states if n != self.server and n not in self.adversary.faulty]

    def _metrics(
        self,
        states: States,
        round: int,
        skipped: list[int] | None = None,
        only_chosen: bool = False,
    ) -> dict[int, Metrics]:
        """Return the scores that each honest client has, unless its model is `skipped`."""
        app, clients = self.app, self._clients(states)
        owners = {node: node if self.server is None else self.server for node in clients}
        usable = {node: owner for node, owner in owners.items() if owner not in (skipped or [])}
        models = {owner: app.model_of(states[owner]) for owner in set(usable.values())}
        name, count = self._metric_name, app.server.count_key
        on_server = name.startswith(SERVER)
        own, central = dict.fromkeys(usable, Metrics()), dict.fromkeys(models, Metrics())
        with app.server.unchanged():  # or the result would depend on `eval-every`
            scored = {node: models[owner] for node, owner in usable.items()}
            if not (only_chosen and on_server):
                own = app.evaluate(round, states, scored)
            if self._by_training:
                trained = app.training_scores(round, states, scored)
                own = {node: own[node] | trained[node] for node in usable}
            # On a graph `evaluate_fn` runs once for each node, so it does only if it is needed.
            if on_server or not (only_chosen or self.server is None):
                for owner, model in models.items():
                    central[owner] = numbers(app.server.evaluate(round, model, on_server), SERVER)
                    if app.server.stopped_after:
                        central[owner][SERVER + "stopped-after"] = app.server.stopped_after
        found = {}
        for node, owner in usable.items():
            excused = not on_server and has_no_samples(own[node], count, prefix_of(name))
            if name not in own[node] | central[owner] and not excused:
                raise ConfigError(
                    f"The app reported no {name!r} at node {node} in round {round}. Where a node "
                    "has no such score, report NaN."
                )
            at_first = partial(self._first_metrics, node, self._by_training)
            found[node] = defined(own[node], count, at_first, name) | central[owner]
        return found

    def _check_sample(self, size: int, round: int) -> None:
        """Refuse a strategy whose sample is too small from the start, and cannot be enlarged."""
        config, server = self.config, self.app.server
        if not (size or round):
            raise ConfigError("The app's strategy asks no node to train in its first round.")
        if server.secure and not round and size < (least := fewest_to_sum(server.secure)):
            raise ConfigError(
                f"The app's strategy samples {size} of the {config.nodes} nodes, and its secure "
                f"aggregation needs {least}. Raise nodes."
            )
        if server.screening and round == min(1, config.rounds - 1) < server.short_samples:
            least = server.screening.on(server.sample).least_sample
            raise ConfigError(
                f"The app's strategy samples {size} of the {config.nodes} nodes, and "
                f"{config.algorithm} with b={config.b} needs {least}. Have it sample more, or "
                f"lower b. {HOW_TO_DRAW * (not server.sample)}".strip()
            )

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
        if secure := server.secure:
            if self.server is None or screens(self.algorithm) or is_screened(server.strategy):
                raise ConfigError(
                    f"{TO_SCREEN_A_SUM} To simulate the sum, give topology=server algorithm=dgd."
                )
            if is_users(type(secure)):
                warnings.append(f"{type(secure).__name__} is taken to sum as Flower's own does.")
        if self.server is None or screens(self.algorithm):
            refuse_central_noise(within_reach(server.strategy))
        if self.server is None:
            if (own := server.own_start) and own.has_own_rounds:
                raise ConfigError("The app's Server runs rounds of its own. Use topology=server.")
            uncalled = [own.name] if own else []
            heard = [kind for kind in kinds if is_users(kind.aggregate_evaluate)]
            uncalled += [f"{kind.__name__}.aggregate_evaluate" for kind in heard]
            warnings += [f"{method} is not called here." for method in uncalled]
            check_needs_no_server(self.app, self._own_nodes[0])
        innermost = kinds[-1]
        aggregate = getattr(innermost, "aggregate_train", None) or innermost.aggregate_fit
        if self.server is None and not aggregate.__qualname__.startswith("FedAvg."):
            warnings.append(
                f"A graph has no server, so {innermost.__name__} only configures the rounds. "
                "Use topology=server to keep its aggregation."
            )
        return warnings
