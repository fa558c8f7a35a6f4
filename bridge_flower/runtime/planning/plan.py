"""All that a run needs: its algorithm, graph, adversary and task, and the hosts made of them."""

import hashlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.catalogue import Method
from bridge_flower.algorithms.consensus import EndingInConsensus
from bridge_flower.algorithms.star import Star
from bridge_flower.algorithms.wrapper import Judged
from bridge_flower.attacks.adversary import Adversary
from bridge_flower.common import State, Vector
from bridge_flower.common.gpu import open_gpu
from bridge_flower.data.assembly import REGRESSION
from bridge_flower.data.samples import Dataset
from bridge_flower.data.trusted import BATCH, OWN
from bridge_flower.defences.detector import Detector, GradingDetector, LabelDetector
from bridge_flower.privacy.ledger import Ledger
from bridge_flower.runtime.channels.base import Channel
from bridge_flower.runtime.channels.compression import CODECS, SPARSE
from bridge_flower.runtime.channels.network import Network
from bridge_flower.runtime.channels.simulated import SimulatedChannel
from bridge_flower.runtime.channels.sparse import Sparsifier
from bridge_flower.runtime.config.keys import Config
from bridge_flower.runtime.config.schedules import SCHEDULES
from bridge_flower.runtime.config.values import SERVER
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.data import load_data, node_rows
from bridge_flower.runtime.planning.graph import check_degrees
from bridge_flower.runtime.planning.identity import identifying_keys
from bridge_flower.runtime.snapshot import Snapshot
from bridge_flower.runtime.stepper import Stepper
from bridge_flower.tasks.base import Scores, Task
from bridge_flower.tasks.kinds import kind_of
from bridge_flower.tasks.saved.module_file import MODULE
from bridge_flower.topology.graph import Topology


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
    on_device: bool = False
    own_data: str = ""
    node_config: str = ""
    loaded: Dataset | None = None
    code: Any = None
    ledger: Ledger | None = None
    """These are the `Task`'s. They are here so that copies of the plan share what is loaded."""
    load: Callable[[Config, str], Dataset] = load_data
    """A peer has its own way, since its data may change."""

    @cached_property
    def task(self) -> Task:
        # A score has no noise, so a device under `epsilon` holds none of its samples out.
        reading = self.config.model_copy(update={"test_share": 0.0}) if self.ledger else self.config
        return kind_of(self.config)(
            self.config,
            self.algorithm,
            self.adversary,
            self.topology.names,
            self.server,
            partial(self.load, reading, self.own_data),
            partial(node_rows, self.config, self.topology.names, bool(self.own_data)),
            self.nodes[0] if self.on_device else None,
            self.own_data,
            self.node_config,
            self.loaded,
            self.code,
            self.ledger,
        )

    def with_data(self) -> Self:
        """Load the user's data and code, and settle the keys that depend on them."""
        keys, remarks, loaded, code = self.task.settle()
        config, warnings = self.config.model_copy(update=keys), [*self.warnings, *remarks]
        return replace(self, config=config, warnings=warnings, loaded=loaded, code=code)

    def with_members(self, topology: Topology) -> Self:
        """Return a device's plan on a graph that has changed, without loading its task again."""
        moved, task = replace(self, topology=topology), self.task.with_members(topology.names)
        vars(moved).update(task=task, fitted=self.fitted)  # where `cached_property` keeps them
        return moved

    def with_samples(self, data: Dataset) -> Self:
        """Return a device's plan with new samples, of the same form."""
        task = self.task.with_samples(data)
        moved = replace(self, loaded=task.loaded, code=task.code)
        vars(moved).update(task=task, fitted=self.fitted)
        return moved

    @property
    def regression(self) -> bool:
        """If so, every accuracy of the run is an R²."""
        return self.config.problem == REGRESSION

    @property
    def metric(self) -> str:
        """What the run's `accuracy` measures."""
        return self.config.metric or ("r2" if self.regression else "accuracy")

    def format_score(self, value: float) -> str:
        return format_score(self.metric, value)

    def lacks_score(self, accuracy: float | None) -> bool:
        """Say whether an accuracy is that of devices under `epsilon` that have no test samples."""
        return bool(self.config.budget) and (accuracy is None or math.isnan(accuracy))

    def format_accuracy(self, accuracy: float) -> str:
        if self.lacks_score(accuracy):
            return "no score"
        return f"{metric_label(self.metric)} {format_score(self.metric, accuracy)}"

    @property
    def server(self) -> int | None:
        """On a star, the node at its centre."""
        config, names = self.config, self.topology.names
        return config.nodes if [config.topology] == names[config.nodes :] == [SERVER] else None

    @property
    def repairs(self) -> bool:
        """Whether the run ends by repairing its models."""
        return self.config.repair and self.task.trusts_samples

    def initial(self) -> Vector:
        return self.task.initial()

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
            strategy, sample = self.task.server_strategy(), self.task.server_sample()
            return Star(algorithm.on_star(), self.server, self.detector, strategy, sample)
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
        kind = LabelDetector if self.task.takes_gradients else Detector
        if kind is LabelDetector and config.excludes and config.unlimited:  # its data may drift
            kind = GradingDetector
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
        return identifying_keys(self.config) | graph | self.task.identity

    @property
    def start_identity(self) -> dict[str, Any]:
        """What a run's folder adds to the identity. Peers need not start from the same model."""
        if not self.config.init_model:
            return {}
        w = self.task.before_growth(self.initial())
        return {"init-model": hashlib.sha256(w.tobytes()).hexdigest()[:16]}

    def check_saved_base(self, folder: Path) -> None:
        """Refuse a folder whose model was trained with other frozen parameters."""
        if (folder / MODULE).exists():
            self.task.state_in(folder)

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
        if config.fraction < 1:
            server += f" that asks {self.task.sample_size} in a round"
        trusted = f"; trusting {self.describe_trusted()}" * bool(config.trusted)
        return (
            f"{config.algorithm}{screening}: {config.nodes} nodes{server}, {faults}; "
            f"{self.task.describe()}{trusted}"
        )

    def describe_trusted(self) -> str:
        key, count = self.config.trusted, self.task.trusted
        if key == OWN:
            return f"each node's own samples, up to {BATCH} in a round"
        if isinstance(count, str):
            return Path(count).name
        source = Path(key).name if isinstance(key, str) else Path(self.own_data).name
        return f"{count:,} sample{'s' * (count != 1)} of {source or 'the training set'}"

    def rate(self, round: int) -> float:
        if not self.task.takes_gradients:
            return 1.0  # no algorithm that runs such a task asks for it
        rate, decay = float(self.config.learning_rate), self.config.decay_rounds
        schedule = SCHEDULES[self.config.schedule_for(self.algorithm)]
        return schedule(rate, decay, round) if decay else rate

    def evaluate_own(self, state: State, round: int) -> Scores:
        """Score the model of a device's one node. Its loss is 0 if it reports none."""
        scores = self.task.evaluate({self.nodes[0]: state}, round)
        return scores._replace(losses=scores.losses.sum(keepdims=True))

    def channel(self) -> Channel:
        """Return the plain channel, unless the config has something simulated on it."""
        task, adversary, codec = self.task, self.adversary, CODECS.get(self.config.compression)
        sparse = Sparsifier() if self.config.compression == SPARSE else None
        codes = bool(codec) and not self.on_device
        if not (adversary.faulty or adversary.links or self.network or codes):
            return Channel(task.participants, codec, sparse)
        attacks = task.attackers_gradient, codes, task.attackers_trigger
        return SimulatedChannel(task.participants, codec, sparse, adversary, self.network, *attacks)

    def host(self, nodes: Iterable[int], snapshot: Snapshot | None = None) -> Host:
        """Return a host of some of the nodes, before their first round or as in a snapshot."""
        config, task = self.config, self.task
        stepper = Stepper(
            self.fitted,
            task.objective,
            self.rate,
            config.rounds,
            config.seed,
            task.optimiser(),
            open_gpu(config.device),
            task.completed,
        )
        neighbourhoods = {node: self.topology.neighbourhoods[node] for node in nodes}
        host = Host(stepper, neighbourhoods, self.channel())
        if snapshot:
            host.restore(snapshot)
        else:
            initial = self.initial()
            for node in host.neighbourhoods:
                host.start(node, initial)
                host.states[node] |= task.first_state(node)
        return host


def metric_label(metric: str) -> str:
    return "R²" if metric == "r2" else metric


def format_score(metric: str, value: float | None) -> str:
    """An app's accuracy may already be a percentage, and its other metrics may be anything."""
    if value is None or math.isnan(value):
        return "undefined"
    if metric == "r2":
        return f"{value:.3f}"
    return f"{value:.1%}" if "acc" in metric.lower() and 0 <= value <= 1 else f"{value:.4g}"
