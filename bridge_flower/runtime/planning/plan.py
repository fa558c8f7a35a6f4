"""All that a run needs: its algorithm, graph, adversary and task, and the hosts made of them."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.catalogue import Method
from bridge_flower.algorithms.consensus import EndingInConsensus
from bridge_flower.algorithms.objective import Objective
from bridge_flower.algorithms.optimiser import ADAMW, FROM_TASK, SGD, Adam, Optimiser
from bridge_flower.algorithms.star import TO_SERVER, ServerStrategy, Star
from bridge_flower.algorithms.wrapper import Judged
from bridge_flower.attacks.adversary import Adversary
from bridge_flower.attacks.base import Poison, Query
from bridge_flower.common import Clock, ConfigError, Indices, State, Vector
from bridge_flower.common.gpu import download, open_gpu, upload
from bridge_flower.data.assembly import CLASSIFICATION, REGRESSION
from bridge_flower.data.samples import Dataset
from bridge_flower.defences.detector import Detector, LabelDetector
from bridge_flower.runtime.channels.base import Channel, Participants
from bridge_flower.runtime.channels.compression import CODECS
from bridge_flower.runtime.channels.network import Network
from bridge_flower.runtime.channels.simulated import SimulatedChannel
from bridge_flower.runtime.config.keys import Config
from bridge_flower.runtime.config.schedules import SCHEDULES
from bridge_flower.runtime.config.values import AUTO, SERVER
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.graph import (
    check_degrees,
)
from bridge_flower.runtime.planning.identity import identifying_keys
from bridge_flower.runtime.planning.init_model import ModelParts, read_init_model
from bridge_flower.runtime.planning.module import make_module, settled_by_module
from bridge_flower.runtime.planning.module_file import MODULE
from bridge_flower.runtime.planning.settling import auto_rate, highest_rate, typical_rate
from bridge_flower.runtime.planning.task import limit_rows, load_data, make_model, partition_rows
from bridge_flower.runtime.snapshot import Snapshot
from bridge_flower.runtime.stepper import Stepper
from bridge_flower.tasks.task import Task
from bridge_flower.tasks.torch_task import find_task
from bridge_flower.topology.graph import Topology

if TYPE_CHECKING:
    from bridge_flower.runtime.planning.own_module import OwnModule

ATTACKERS_BATCH = 128
"""How many of the honest nodes' samples give a white-box attack its gradient."""


class Scores(NamedTuple):
    """An evaluation, with an entry for each honest node."""

    losses: Vector
    accuracies: Vector
    metrics: list[dict[str, float]]
    """Named scores: all that a user's app reports, or a task's own in the last round."""


class ModuleParts(NamedTuple):
    """What it takes, beside a node's vector, to put its model back into a torch module."""

    scaling: Mapping[str, Any]
    layout: Mapping[str, list[int]] | None
    """The name and shape of each array in the vector."""
    untrained: Iterable[tuple[int, Mapping[str, Any]]]
    """Each node's other arrays."""
    base: Mapping[str, str] = {}
    """The checksum of each frozen array that is not saved."""


@dataclass(frozen=True)
class Plan:
    """The same config gives the same plan in every process, so only the config need travel."""

    config: Config
    """With every `auto` that applies replaced by its value."""
    method: Method
    algorithm: Algorithm
    topology: Topology
    own_graph: bool
    """Whether the graph is the user's, so that the config alone cannot make it again."""
    adversary: Adversary
    nodes: list[int]
    """The nodes that take part: all of them, or the one that holds the pooled data."""
    warnings: list[str]
    own_data: str = ""
    """A device's own file, which takes the place of its share of the data set."""
    loaded: Dataset | None = None
    """The user's data, where it has settled the config."""
    module: Any = None
    """The `TorchModel` of the user's task, likewise. Copies of the plan share it."""
    on_device: bool = False

    @cached_property
    def task(self) -> Task:
        """Loaded at first use, since the server of real devices has no data."""
        config, data = self.config, self.loaded or load_data(self.config, self.own_data)
        module = self.module or (make_module(config, data, self.on_device) if config.task else None)
        data = module.data if module else data
        shards = self._shards(data) * (config.nodes if self.own_data else 1)
        batch_size = config.batch_size
        if self.algorithm.pools_data:
            honest = [rows for node, rows in enumerate(shards) if node not in self.adversary.faulty]
            shards = [np.concatenate(honest)] * config.nodes
            batch_size *= len(honest)  # as many samples a round as they would see together
        decay = 0.0 if config.optimizer in (ADAMW, FROM_TASK) else config.weight_decay
        parts = shards, batch_size, decay, config.seed, config.local_steps
        if not module:
            return Task(data, make_model(config, data), *parts)
        from bridge_flower.tasks.pytorch.scoring import ModuleTask

        return ModuleTask(data, module, *parts, config.metric)

    def with_data(self) -> Self:
        """Load the user's data, and settle the keys that depend on it."""
        if (config := self.config).builtin_task:
            return self
        data = load_data(config, self.own_data)
        settled: dict[str, object] = {"problem": CLASSIFICATION if data.classes else REGRESSION}
        module = make_module(config, data, self.on_device) if config.task else None
        remarks = list[str]()
        if module:
            data, (settled, remarks) = (
                module.data,
                settled_by_module(config, module, self.adversary),
            )
        warnings = [*self.warnings, *data.warnings, *remarks]
        if config.optimizer != SGD:
            pass  # its steps do not grow with the data's curvature
        elif config.learning_rate == AUTO and self.own_data:
            settled["learning_rate"] = rate = auto_rate(typical_rate(config, data), self.algorithm)
            warnings.append(
                f"learning-rate=auto is {rate} on this device's data, and may differ on the "
                "others. Set learning-rate, or give the run a data-schema."
            )
        elif config.learning_rate == AUTO:
            highest = highest_rate(config, self.algorithm, data, self._shards(data))
            settled["learning_rate"] = auto_rate(
                min(typical_rate(config, data), highest), self.algorithm
            )
        elif config.data_schema and not config.task:
            highest = highest_rate(config, self.algorithm, data, self._shards(data))
            if float(config.learning_rate) > (limit := auto_rate(highest, self.algorithm)):
                warnings.append(
                    f"learning-rate={config.learning_rate} may diverge on this data, which allows "
                    f"{limit}. Lower it, or make a new schema that includes this data."
                )
        if not data.classes and self.adversary.backdoors:
            raise ConfigError("A backdoor needs classes. Choose another attack for a regression.")
        config = config.model_copy(update=settled)
        return replace(self, config=config, loaded=data, module=module, warnings=warnings)

    def with_members(self, topology: Topology) -> Self:
        """Return a device's plan on a graph that has changed, without loading its task again.

        Nodes beyond those of the config take the founders' shares of a common data set in turn.
        """
        moved, shards = replace(self, topology=topology), self.task.shards
        founders = self.config.nodes
        task = replace(self.task, shards=[shards[n % founders] for n in range(len(topology))])
        vars(moved).update(task=task, fitted=self.fitted)  # where `cached_property` keeps them
        return moved

    @property
    def regression(self) -> bool:
        """If so, every accuracy of the run is an R²."""
        return self.config.problem == REGRESSION

    @property
    def metric(self) -> str:
        """What the run's `accuracy` measures."""
        return self.config.metric or ("r2" if self.regression else "accuracy")

    def format_accuracy(self, accuracy: float) -> str:
        return f"{metric_label(self.metric)} {format_score(self.metric, accuracy)}"

    @property
    def server(self) -> int | None:
        """On a star, the node at its centre."""
        config, names = self.config, self.topology.names
        return config.nodes if [config.topology] == names[config.nodes :] == [SERVER] else None

    def reported(self, nodes: Iterable[int]) -> list[int]:
        """Return those of the nodes whose models are the result: the honest ones, or the server."""
        if self.server is not None:
            return [node for node in nodes if node == self.server]
        return [node for node in nodes if node not in self.adversary.faulty]

    def initial(self) -> Vector:
        """Return the parameters that every node starts from."""
        return self._trained.copy() if self.config.init_model else self._untrained()

    @cached_property
    def fitted(self) -> Algorithm:
        """The algorithm for the task's model, whose size may raise its least neighbourhood."""
        config, size = self.config, self.initial().size
        if self.server is None:
            check_degrees(
                config.algorithm,
                lambda b: self.method.make(b).fitted(size),
                config.b,
                self.topology,
            )
        return self.fitted_to(size)

    def fitted_to(self, size: int) -> Algorithm:
        """Return all that a node runs, for a model with so many parameters."""
        algorithm, steps = self.algorithm.fitted(size), self.config.consensus_steps
        if self.server is not None:
            return Star(algorithm.on_star(), self.server, self.detector, self._server_strategy())
        if self.detector:
            algorithm = Judged(algorithm, self.detector)
        if isinstance(steps, int) and steps:
            return EndingInConsensus(algorithm, self.config.rounds, steps)
        return algorithm

    @cached_property
    def detector(self) -> Detector | None:
        config = self.config
        if config.detect == "off":
            return None
        kind = Detector if config.app else LabelDetector
        return kind(config.detect_window, config.detect_threshold, config.excludes)

    @cached_property
    def network(self) -> Network | None:
        config = self.config
        conditions = config.edge_uptime, config.message_loss, config.max_delay
        return None if conditions == (1, 0, 0) else Network(self.topology, config.seed, *conditions)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What decides the result."""
        graph = {"topology": self.topology.digest()}
        return identifying_keys(self.config) | graph | self._task_identity

    @property
    def start_identity(self) -> dict[str, Any]:
        """What a run's folder adds to the identity. Peers need not start from the same model."""
        if not self.config.init_model:
            return {}
        return {"init-model": hashlib.sha256(self._trained.tobytes()).hexdigest()[:16]}

    @property
    def base_digest(self) -> str:
        """A short digest of the frozen arrays that all nodes must share, or "" if there are none.

        For a user's module it needs the task, and so the data.
        """
        return self._own_module.digest if self._own_module else ""

    def check_saved_base(self, folder: Path) -> None:
        """Refuse a folder whose model was trained with other frozen parameters."""
        if self.config.task and (folder / MODULE).exists() and self._own_module:
            self._own_module.check_saved(folder)

    def task_state_in(self, folder: Path) -> State:
        """Return what a node's state needs beside the model in a folder, where that has it."""
        return self._own_module.state_in(folder) if self._own_module else {}

    @property
    def needs_one_host(self) -> bool:
        """Whether a server's model can be judged only with its clients' states at hand."""
        if self.server is None:
            return False
        return bool(self.config.app or (self._own_module and self._own_module.keeps_state))

    @property
    def eval_every(self) -> int:
        return self.config.eval_every or math.ceil(self.config.rounds / 20)

    def describe(self) -> str:
        config, faulty = self.config, len(self.adversary.faulty)
        counts = {"faulty": faulty, "bad links into each": config.faulty_links}
        faults = " and ".join(f"{count} {what}" for what, count in counts.items() if count)
        faults = f"{faults} ({config.attack})" if faults else "none faulty"
        screening = f" with b={config.b}" if self.method.takes_b else ""
        server = " and a server" * (self.server is not None)
        return (
            f"{config.algorithm}{screening}: {config.nodes} nodes{server}, {faults}; "
            f"{self._describe_task()}"
        )

    def rate(self, round: int) -> float:
        rate, decay = float(self.config.learning_rate), self.config.decay_rounds
        schedule = SCHEDULES[self.config.schedule_for(self.algorithm)]
        return schedule(rate, decay, round) if decay else rate

    def objective(self, node: int, round: int) -> Objective:
        attack = self.adversary.attack_of(node, round)
        task = self.task.poisoned(node, attack.poison) if isinstance(attack, Poison) else self.task
        return task.objective(node, round)

    def attackers_gradient(self, query: Query) -> Vector:
        """Take it on a random batch of all the honest nodes' samples."""
        pool, poison = self._honest_rows, query.poison.poison if query.poison else None
        rows = pool[query.rng.integers(len(pool), size=ATTACKERS_BATCH)]
        w = upload(query.w, open_gpu(self.config.device))
        task = self.task.at({query.attacker: dict(query.state)})
        return download(task.gradient_on(rows, w, poison, (query.attacker, query.round)))

    def evaluate(self, states: Mapping[int, State], round: int) -> Scores:
        """Score the reported models of some nodes: on a sample, until the last round."""
        models = {node: states[node]["w"] for node in self.reported(states)}
        return self.score(models, round, states)

    def score(
        self, models: Mapping[int, Vector], round: int, states: Mapping[int, State]
    ) -> Scores:
        ws, nodes, task = list(models.values()), list(models), self.task.at(states)
        with np.errstate(all="ignore"):
            if round == self.config.rounds:
                return Scores(*task.evaluate_fully(ws, nodes))
            return Scores(*task.evaluate(ws, self.config.eval_samples, nodes), [])

    def evaluate_own(self, state: State, round: int) -> Scores:
        """Score the model of a device's one node, even if the config makes it Byzantine."""
        return self.score({self.nodes[0]: state["w"]}, round, {self.nodes[0]: state})

    def backdoor_success(self, attack: Poison, states: Mapping[int, State]) -> float | None:
        assert attack.aim
        nodes = self.reported(states) or states  # a Byzantine device measures its own model
        ws = [states[node]["w"] for node in nodes]
        return self.task.at(states).success_of(attack.aim, ws, [*nodes])

    def module_parts(
        self, models: Mapping[int, Vector], snapshot: Callable[[], Snapshot]
    ) -> ModuleParts:
        scaling, module = self.task.data.scaling, self._own_module
        if not module:
            return ModuleParts(scaling, None, [])
        return ModuleParts(scaling, *module.parts(models, snapshot().states))

    @property
    def legend(self) -> dict[str, Any]:
        """Entries of the summary that say what was learnt."""
        return dict(self.task.data.legend)

    def channel(self) -> Channel:
        """Return the plain channel, unless the config has something simulated on it."""
        adversary, codec = self.adversary, CODECS[self.config.compression]
        codes = bool(codec) and not self.on_device
        if not (adversary.faulty or adversary.links or self.network or codes):
            return Channel(self._participants, codec)
        return SimulatedChannel(
            self._participants, codec, adversary, self.network, self.attackers_gradient, codes
        )

    def host(self, nodes: Iterable[int], snapshot: Snapshot | None = None) -> Host:
        """Return a host of some of the nodes, before their first round or as in a snapshot."""
        config = self.config
        stepper = Stepper(
            self.fitted,
            self.objective,
            self.rate,
            config.rounds,
            config.seed,
            self._optimiser(),
            open_gpu(config.device),
            self._own_module.completed if self._own_module else dict,
        )
        neighbourhoods = {node: self.topology.neighbourhoods[node] for node in nodes}
        host = Host(stepper, neighbourhoods, self.channel())
        if snapshot:
            host.restore(snapshot)
        else:
            initial = self.initial()
            for node in host.neighbourhoods:
                host.start(node, initial)
                host.states[node] |= self._task_state(node)
        return host

    def _untrained(self) -> Vector:
        return self.task.initial()

    @cached_property
    def _trained(self) -> Vector:
        w = read_init_model(Path(self.config.init_model), self._untrained(), self._parts())
        if self._own_module:
            _ = self._own_module.first_state  # it may refuse the file too
        return w

    def _parts(self) -> ModelParts:
        if self._own_module:
            return self._own_module.model_parts()
        return ModelParts(self.task.model.shapes, [], {})

    @cached_property
    def _own_module(self) -> "OwnModule | None":
        if not self.config.task:
            return None
        from bridge_flower.runtime.planning.own_module import OwnModule  # it loads torch

        return OwnModule(self.task, self.config.init_model)

    def _shards(self, data: Dataset) -> list[Indices]:
        """Return each node's training rows, or on a device with its own data, that node's."""
        config = self.config
        if self.own_data:
            return limit_rows(config, [np.arange(len(data.train))])
        return limit_rows(config, partition_rows(config, data, self.topology.names[: config.nodes]))

    @cached_property
    def _honest_rows(self) -> Indices:
        honest = sorted(set(range(self.config.nodes)) - self.adversary.faulty)
        return np.concatenate([self.task.shards[node] for node in honest])

    @property
    def _task_identity(self) -> dict[str, Any]:
        return {"data": self.task.data.train.digest()} if self.own_data or self.loaded else {}

    def _describe_task(self) -> str:
        config = self.config
        model, data = Path(config.task).name or f"{config.model} model", Path(config.dataset).name
        notes = [config.partition]
        if self.loaded:
            kind = f"{self.loaded.classes} classes" if self.loaded.classes else config.problem
            notes = [kind] * (kind != AUTO)
            by_file = self.loaded.owners and "sites" not in self.loaded.legend
            notes.append("a file for each node" if by_file else config.partition)
            data = "its own data" if config.task and find_task(config.task).data else data
        if self.own_data or (config.data_schema and not self.loaded):
            return f"{model} on {Path(self.own_data).name or 'the data of each device'}"
        return f"{model} on {data} ({', '.join(notes)})"

    def _optimiser(self) -> Optimiser:
        config, on_star = self.config, self.server is not None
        keys = config.momentum, config.nesterov, config.local_steps, config.l1, on_star
        if config.optimizer == SGD:
            return Optimiser(*keys)
        if config.optimizer == FROM_TASK:
            from bridge_flower.tasks.pytorch.optimiser import TasksOptimiser

            model: Any = self.task.model
            return TasksOptimiser(*keys, model=model)
        return Adam(*keys, config.weight_decay if config.optimizer == ADAMW else 0.0)

    def _server_strategy(self) -> ServerStrategy | None:
        return None

    def _task_state(self, node: int) -> State:
        return self._own_module.first_state if self._own_module else {}

    def _participants(self, states: Mapping[int, State], clock: Clock) -> Participants:
        if self.server is None:
            return Participants()
        return Participants([self.server] if clock.exchange == TO_SERVER else range(self.server))


def metric_label(metric: str) -> str:
    return "R²" if metric == "r2" else metric


def format_score(metric: str, value: float | None) -> str:
    """An app's accuracy may already be a percentage, and its other metrics may be anything."""
    if value is None or math.isnan(value):
        return "undefined"
    if metric == "r2":
        return f"{value:.3f}"
    return f"{value:.1%}" if "acc" in metric.lower() and 0 <= value <= 1 else f"{value:.4g}"
