"""The `Task` interface: all that the engine asks about what a run learns. See `kinds/`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.objective import Objective
from bridge_flower.algorithms.optimiser import Optimiser
from bridge_flower.algorithms.star import TO_SERVER, ServerStrategy, server_screening
from bridge_flower.attacks.adversary import Adversary
from bridge_flower.attacks.base import Poison, Query
from bridge_flower.attacks.poison import Poisoner
from bridge_flower.attacks.triggers import COLUMNS, TOKEN
from bridge_flower.common import (
    Clock,
    ConfigError,
    Indices,
    Participants,
    Purpose,
    State,
    Vector,
    stream,
)
from bridge_flower.data.samples import Dataset
from bridge_flower.privacy.accounting import Budget, Spent
from bridge_flower.privacy.ledger import Ledger
from bridge_flower.server.sampling import Sample

States = Mapping[int, State]
Model = TypeVar("Model")


@dataclass(frozen=True)
class Job(Generic[Model]):
    """A model to repair, in the form that `repair` takes."""

    module: Any
    samples: Sequence[Any]
    """Each is a `TorchBatch`."""
    model_of: Callable[[Any], Model]
    """The way back from the repaired module."""


class Unrepairable(ConfigError):  # noqa: N818
    """The model or the samples are of a kind that can be neither scanned nor repaired."""


class BackdoorUntested(Exception):  # noqa: N818
    """`Task.backdoor_success` can give no true figure. The message is a sentence that says why."""


def check_same_on_devices(poisoner: Poisoner) -> None:
    if poisoner.trigger and poisoner.trigger.name in (TOKEN, COLUMNS):
        raise BackdoorUntested(
            "Each device fits the trigger to its own data, so this one's is not the "
            "attackers'. Give the trigger as a function."
        )


class Keys(Protocol):
    """The keys of a run's config that tasks read."""

    algorithm: str
    app: str
    app_config: str
    b: int
    batch_size: int
    clip_norm: float
    consensus_steps: int | Literal["auto"]
    data_schema: str
    dataset: str
    device: str
    eval_samples: int
    fraction: float
    init_model: str
    l1: float
    learning_rate: float | Literal["auto"]
    local_samples: int
    local_steps: int
    metric: str
    model: str
    node_config: str
    momentum: float
    nesterov: bool
    nodes: int
    optimizer: str
    partition: str
    problem: str
    resume: str
    rounds: int
    seed: int
    task: str
    test_share: float
    trusted: int | str
    weight_decay: float

    @property
    def model_fields_set(self) -> set[str]:
        """Those that the user has given."""

    @property
    def budget(self) -> Budget | None: ...


class Settled(NamedTuple):
    """What loading a task has shown. Later copies of the task are given `loaded` and `code`."""

    keys: Mapping[str, object] = {}
    warnings: Sequence[str] = ()
    loaded: Dataset | None = None
    code: Any = None


class Scores(NamedTuple):
    """An evaluation, with an entry for each model."""

    losses: Vector
    accuracies: Vector
    metrics: list[dict[str, float]]
    """Named scores, in the last round or, with `own_metrics`, in every round."""


@dataclass(frozen=True, eq=False)
class Task(ABC):
    """A plan makes one in every process, so it loads nothing until that is needed.

    The server of real devices has no data, and a sweep lists its cells without running user code.
    """

    config: Keys
    algorithm: Algorithm
    adversary: Adversary
    names: Sequence[Hashable]
    """Of all the graph's nodes."""
    server: int | None
    read: Callable[[], Dataset]
    """Reads the samples that the config or the device names."""
    split: Callable[[Dataset], list[Indices]]
    """Gives each node's training rows, or on a device with its own data, that node's."""
    device_node: int | None
    """On a real device, its one node."""
    own_data: str
    """A device's own file, which takes the place of its share of the data set."""
    node_config: str
    """A device's `--node-config`."""
    loaded: Dataset | None
    """The user's data, if it has been loaded already."""
    code: Any
    """The user's module or app, likewise."""
    ledger: Ledger | None
    """On a real device, what it has spent of `epsilon`."""

    takes_gradients: ClassVar[bool] = True
    """If not, all that a node can do is to train a model, and the learning rate is its own."""
    finds_own_data: ClassVar[bool] = False
    """If so, a device is given a `node_config`, and no data."""
    own_metrics: ClassVar[bool] = False
    """If so, each node measures on its own samples, and all its named scores are recorded."""

    # Settling the config

    @staticmethod
    def implied_keys(config: Keys) -> dict[str, object]:
        """Return the keys that a simulation takes from the user's code, before any are checked."""
        return {}

    @staticmethod
    def refused_keys(config: Keys) -> dict[str, str]:
        """Return the keys that must keep their defaults, each with the reason."""
        return dict.fromkeys(("app_config", "node_config"), "it needs app=FOLDER")

    @staticmethod
    def own_reader(config: Keys) -> Callable[[], Dataset] | None:
        """Return what reads the samples, if the user's code has them."""
        return None

    @abstractmethod
    def usual_keys(self) -> dict[str, object]:
        """Return the value of each `auto` that can be told without loading anything."""

    @abstractmethod
    def settle(self) -> Settled:
        """Load the user's data and code, and refuse what cannot be honoured."""

    @property
    def reads_users_data(self) -> bool:
        """Whether `read` is costly, so that hosts should share its result."""
        return not self.finds_own_data

    # Learning

    def initial(self) -> Vector:
        """Return the parameters that every node starts from."""
        return self._init_model.copy() if self.config.init_model else self.untrained()

    @abstractmethod
    def untrained(self) -> Vector:
        """Return the first parameters of a run that has no `init-model`."""

    def before_growth(self, w: Vector) -> Vector:
        """Return those of the parameters that the model had before its schema grew."""
        return w

    def first_state(self, node: int) -> State:
        """Return what a node starts with, beside its parameters."""
        return {}

    def completed(self, state: State) -> State:
        """Add to an empty or a stored state what it lacks, or refuse a stored one."""
        return dict(state)

    @abstractmethod
    def objective(self, node: int, round: int) -> Objective:
        """Return a node's loss, on samples that it has poisoned if that is its attack."""

    @abstractmethod
    def optimiser(self) -> Optimiser: ...

    @abstractmethod
    def attackers_gradient(self, query: Query) -> Vector:
        """Answer a white-box attack."""

    def attackers_trigger(self, query: Query) -> Vector:
        """Return the values of an attack's trigger, tuned further. It needs `takes_gradients`."""
        raise NotImplementedError

    def participants(self, states: States, clock: Clock) -> Participants:
        """Return who takes part in the coming exchange."""
        if self.server is None:
            return Participants()
        server, clients = [self.server], self.server
        if (count := self.sample_size) == clients:
            return Participants(server if clock.exchange == TO_SERVER else range(clients))
        rng = stream(self.config.seed, Purpose.CLIENTS, round=clock.round)
        sample = set(rng.choice(clients, count, replace=False).tolist())
        if clock.exchange == TO_SERVER:
            return Participants(steppers=server, senders=sample)
        return Participants(steppers=sample, senders=server)

    @cached_property
    def sample_size(self) -> int:
        """How many clients a server asks. As in Flower, the fraction is rounded down."""
        config = self.config
        wanted = int(np.round(config.fraction * config.nodes, 6))
        sample = Sample(wanted, config.nodes, 1, config.rounds)
        return server_screening(self.algorithm).enough(sample)

    def server_strategy(self) -> ServerStrategy | None:
        """Return how a server makes its next model from the screened ones, if not as their mean."""
        return None

    def server_sample(self) -> Callable[[], Sample | None] | None:
        """Return what tells a server how its clients were chosen, unless it was at random."""
        return None

    @property
    def needs_one_host(self) -> bool:
        """Whether a server's model can be judged only with its clients' states at hand."""
        return False

    def with_members(self, names: Sequence[Hashable]) -> Self:
        """Return the task of a graph that has changed. Nothing is loaded again."""
        vars(moved := copy.copy(self)).update(names=names)
        return moved

    def with_samples(self, data: Dataset) -> Self:
        """Return the task of a device whose own data has changed, or refuse that data."""
        raise NotImplementedError

    # Scoring

    def reported(self, nodes: Iterable[int]) -> list[int]:
        """Return those whose models are the result: the honest ones, the server, or a device's."""
        if self.device_node is not None:  # even if the config makes it Byzantine
            return list(nodes)
        if self.server is not None:
            return [node for node in nodes if node == self.server]
        return [node for node in nodes if node not in self.adversary.faulty]

    @abstractmethod
    def evaluate(self, states: States, round: int) -> Scores:
        """Score the reported models. Nothing is changed."""

    @abstractmethod
    def backdoor_success(self, attack: Poison, states: States, of: States | None = None) -> float:
        """Return the reported models' mean accuracy on an attack's form of the test samples.

        The models are those of `of`, or else of `states`. A tuned trigger is taken from `states`,
        which must be a snapshot's. Raises `BackdoorUntested` if no true figure can be given.
        """

    def spent(self, states: States) -> Spent:
        """Return the most privacy that an honest node has spent, in a run that has a budget."""
        raise NotImplementedError

    @property
    def data(self) -> Dataset | None:
        """None if the task `finds_own_data`."""
        return None

    @property
    def scores_a_share(self) -> bool:
        """Whether the config alone shows that the accuracy lies between 0 and 1."""
        return False

    @property
    def trusts_samples(self) -> bool:
        return bool(self.config.trusted)

    def repair_job(self, node: int, states: States) -> Job[State]:
        """Return a node's model and its trusted samples, and the way back to a state.

        That state serves only for scoring and saving.
        """
        raise Unrepairable("The task has no torch module.")

    # Saving and loading

    @abstractmethod
    def save(self, folder: Path, models: Mapping[int, Vector], states: States) -> None:
        """Write what `load_model` needs beside the vectors."""

    @abstractmethod
    def read_model(self, path: Path) -> Vector:
        """Read `init-model`."""

    def state_in(self, folder: Path) -> State:
        """Return what goes with the model in a folder, or refuse one of another frozen base."""
        return {}

    # Identity

    @property
    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What decides the result, beside the keys and the graph."""

    @property
    def trusted(self) -> int | str:
        """How many samples are trusted or, where that is not one known number, the key's value."""
        return self.config.trusted

    @property
    def base_digest(self) -> str:
        """A short digest of the frozen arrays that all nodes must share, if there are any."""
        return ""

    @property
    @abstractmethod
    def legend(self) -> dict[str, Any]:
        """Entries of the summary that say what was learnt."""

    @abstractmethod
    def describe(self) -> str: ...

    @cached_property
    def _init_model(self) -> Vector:
        return self.read_model(Path(self.config.init_model))
