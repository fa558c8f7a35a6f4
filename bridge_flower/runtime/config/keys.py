"""The keys of a run. The docs' table and the Flower app's declared keys are made from this."""

import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.consensus import APP_CONSENSUS_STEPS
from bridge_flower.algorithms.optimiser import OPTIMISERS
from bridge_flower.common import ConfigError, spelled, suggest
from bridge_flower.data.assembly import CLASSIFICATION, MULTI_LABEL, MULTI_OUTPUT, REGRESSION
from bridge_flower.data.datasets import DATASETS
from bridge_flower.data.partitions import PARTITIONS
from bridge_flower.data.reading import DATA_FORMAT, IMPUTE, REFUSE
from bridge_flower.privacy.accounting import Budget
from bridge_flower.runtime.channels.compression import COMPRESSIONS, NONE
from bridge_flower.runtime.config import values
from bridge_flower.runtime.config.attackers import check_attack_is_named, settled_attackers
from bridge_flower.runtime.config.schedules import SCHEDULES
from bridge_flower.runtime.config.values import AUTO
from bridge_flower.runtime.migrations.keys import (
    FORMAT,
    refuse_later,
    refuse_removed,
    upgraded,
    with_former_defaults,
)
from bridge_flower.tasks.models.catalogue import MODELS
from bridge_flower.topology.families import FAMILIES

_DETECT = ["off", "rank", "exclude"]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _choice(names: Iterable[str]) -> AfterValidator:
    return AfterValidator(lambda value: values.one_of(names, value))


Count = Annotated[int, Field(ge=0, le=2**31 - 1)]
Probability = Annotated[float, Field(ge=0, le=1)]
Seconds = Annotated[float, Field(gt=0, le=1e6)]
Location = Annotated[str, AfterValidator(values.absolute)]


class Config(BaseModel):
    """A complete, valid set of keys. Make one with `make_config`, for its error messages."""

    model_config = ConfigDict(
        alias_generator=spelled, extra="forbid", frozen=True, strict=True, allow_inf_nan=False
    )

    algorithm: Annotated[str, AfterValidator(values.algorithm)] = Field(
        "robust",
        description="The method that the nodes run: one that `bridge-flower list` shows, a chain "
        "such as `nnm+ios`, or your own class as `module:name`.",
    )
    options: Annotated[str, BeforeValidator(values.options)] = Field(
        "", description='The algorithm\'s own settings, such as `"radius=0.1,iterations=5"`.'
    )
    b: Count = Field(2, description="How many Byzantine neighbours each node tolerates.")
    trusted: Annotated[Count | str, BeforeValidator(values.trusted)] = Field(
        0,
        description="The samples by which `robust` also judges the updates: a number to set "
        "aside, a path, or `own`. With `app`, it is a number, `module:name` or "
        "`file.py:name`.",
    )
    repair: bool = Field(
        True,
        description="Whether a run with trusted samples ends by repairing its models.",
    )
    nodes: int = Field(
        50,
        ge=1,
        le=100_000,
        description="The number of nodes in a generated graph. With data divided by files or a "
        "column, the default is one for each site, and up to 12 form a `complete` "
        "graph.",
    )
    topology: Annotated[str, AfterValidator(values.topology)] = Field(
        "erdos-renyi",
        description=f"The graph: {_listed(FAMILIES)}, or the path of a graph file. `server` is "
        "a star, whose server screens the nodes' models.",
    )
    fraction: float = Field(
        1.0,
        gt=0,
        le=1,
        description="The fraction of its clients that a server draws in each round. `b` still "
        "counts the attackers among all.",
    )
    directed: bool = Field(
        False,
        description="Whether an edge list's or a matrix's edges go only from source to target.",
    )
    edge_probability: Probability = Field(
        0.5, description="The probability of each edge in an `erdos-renyi` graph."
    )
    degree: int = Field(
        10,
        ge=1,
        description="Each node's neighbours in a `ring-lattice`, `random-regular` or "
        "`small-world` graph.",
    )
    rewire_probability: Probability = Field(
        0.1, description="The probability that an edge of a `small-world` graph is rewired."
    )
    radius: float = Field(
        0.5,
        gt=0,
        le=2,
        description="The distance within which the nodes of a `geometric` graph are linked, in "
        "the unit square.",
    )
    byzantine: Annotated[Count | str, BeforeValidator(values.nodes)] = Field(
        "auto",
        description='How many Byzantine nodes the seed chooses, or a list such as `"3,17"` or '
        '`"[3]"`. `auto` is 0, or 2 with an `attack` and no `faulty-links`.',
    )
    faulty_links: Count = Field(
        0,
        description="How many links into each node, drawn anew in every round, deliver the attack.",
    )
    attack: Annotated[str, BeforeValidator(values.joined), AfterValidator(values.attacks)] = Field(
        "auto",
        description="What the Byzantine nodes send: attacks that `bridge-flower list` shows, with "
        "any prefixes and separated by commas, or your own function as `module:callable`. `auto` "
        "is `gaussian`.",
    )
    attack_scale: Annotated[
        Annotated[float, Field(ge=0, le=values.MAX_SCALE)] | str, BeforeValidator(values.scales)
    ] = Field(
        "auto",
        description="The strength of each attack. `auto` is its default, and `worst` searches "
        "for the most harmful.",
    )
    attack_start: Annotated[Count | str, BeforeValidator(values.starts)] = Field(
        0,
        description="The round in which each attack starts.",
    )
    attack_stop: Annotated[Count | str, BeforeValidator(values.starts)] = Field(
        0,
        description="The round after which each attack's nodes behave again. 0 means never.",
    )
    trigger: Annotated[str, AfterValidator(values.trigger)] = Field(
        "auto",
        description="What sets off a backdoor: `patch`, `blend`, `token`, `columns`, or your own "
        "function as `module:callable`. `auto` goes by the data.",
    )
    target: Annotated[str, BeforeValidator(values.a_class)] = Field(
        "auto",
        description="The class that a backdoor or `targeted-flip` gives, by name or number. "
        "`auto` is the first.",
    )
    source: Annotated[str, BeforeValidator(values.a_class)] = Field(
        "auto",
        description="The class that `targeted-flip` turns into the target. `auto` is the first "
        "other one.",
    )
    detect: Annotated[str, BeforeValidator(values.detect), _choice(_DETECT)] = Field(
        "off",
        description="`rank` ranks suspected attackers, and `exclude` also ignores the flagged "
        "ones.",
    )
    detect_window: int = Field(
        5,
        ge=1,
        le=2**31 - 1,
        description="The rounds over which a neighbour's scores are averaged.",
    )
    detect_threshold: float = Field(
        3.0,
        ge=1,
        description="The mean score above which a window counts against a neighbour.",
    )
    edge_uptime: float = Field(
        1.0,
        gt=0,
        le=1,
        description="The probability that an edge of the graph is present in a round.",
    )
    message_loss: Probability = Field(0.0, description="The probability that a message is lost.")
    max_delay: int = Field(
        0,
        ge=0,
        le=100,
        description="The longest random delay of a message, in exchanges.",
    )
    compression: Annotated[str, _choice(COMPRESSIONS)] = Field(
        NONE,
        description="How a node codes the change in its vector since the last one that it sent: "
        f"{', '.join(f'`{name}`' for name in COMPRESSIONS)}.",
    )
    app: Annotated[str, AfterValidator(values.app)] = Field(
        "",
        description="The folder of your own Flower app.",
    )
    app_config: Annotated[str, BeforeValidator(values.app_config)] = Field(
        "", description='Changes to the app\'s own run config, such as `"lr=0.1,local-epochs=2"`.'
    )
    node_config: Annotated[str, BeforeValidator(values.node_config)] = Field(
        "",
        description="What your app's clients find in `context.node_config`, such as "
        "`\"path='data/{node}'\"`.",
    )
    metric: str = Field(
        "",
        description="The metric of your app or task that is reported as `accuracy`. For an app, "
        'the default is the one whose name holds "acc". Write `-NAME` for one where less is '
        "better.",
    )
    task: Annotated[str, AfterValidator(values.users)] = Field(
        "", description="Your own PyTorch model, loss and data, as `module:name` or `file.py:name`."
    )
    dataset: Annotated[str, AfterValidator(values.dataset)] = Field(
        "digits",
        description=f"The data set: {_listed(DATASETS)}, or the path of your own file or folder.",
    )
    data_schema: Annotated[str, AfterValidator(values.data_schema)] = Field(
        "",
        description="The file from `bridge-flower schema`, by which devices read their own data "
        "alike.",
    )
    label: Annotated[str, BeforeValidator(values.columns)] = Field(
        "", description="The column of a table to predict."
    )
    ignore: Annotated[str, BeforeValidator(values.columns)] = Field(
        "", description="The columns of a table to leave out, separated by commas."
    )
    categorical: Annotated[str, BeforeValidator(values.columns)] = Field(
        "",
        description="The numeric columns to read as text, such as codes, separated by commas.",
    )
    as_is: Annotated[str, BeforeValidator(values.columns)] = Field(
        "",
        description="The columns never to treat as ids, sentinels or outliers, separated by "
        "commas.",
    )
    header: Annotated[bool | Literal["auto"], BeforeValidator(values.auto)] = Field(
        "auto",
        description="Whether a table has a header. With `false`, columns go by their "
        "positions from 0. `auto` expects a header, and refuses one that looks like data.",
    )
    missing: Annotated[str, _choice([IMPUTE, REFUSE])] = Field(
        "impute",
        description="Whether to `impute` a table's missing cells, or `refuse` the file.",
    )
    missing_values: Annotated[str, BeforeValidator(values.cells)] = Field(
        "",
        description="The numbers or words that stand for a missing cell in a table, separated by "
        'commas. `COLUMN:VALUE` holds for one column only, as in `"-200,age:999"`.',
    )
    standardise: bool = Field(
        True,
        description="Whether to scale numeric columns to mean 0 and standard deviation 1.",
    )
    image_size: int = Field(
        0,
        ge=0,
        le=4096,
        description="The side, in pixels, to which your images are cropped and scaled. 0 leaves "
        "them alone.",
    )
    problem: Annotated[
        str, _choice([AUTO, CLASSIFICATION, REGRESSION, MULTI_LABEL, MULTI_OUTPUT])
    ] = Field(
        "auto",
        description="`classification` or `regression`, or for a task also `multi-label` or "
        "`multi-output`. `auto` decides from the labels.",
    )
    test_share: float = Field(
        0.2,
        gt=0,
        lt=1,
        description="The fraction of your own data to hold out, if it has no test set.",
    )
    data_dir: Location = Field(
        "",
        description="The data set's folder, by default the user's cache.",
    )
    download: bool = Field(False, description="Whether to download the data set if it is missing.")
    classes: int = Field(
        10,
        ge=2,
        le=100_000,
        description="The number of classes, when real devices bring `.npz` files and no schema.",
    )
    partition: Annotated[str, AfterValidator(values.partition)] = Field(
        "iid",
        description=f"How the training data is divided among the nodes: {_listed(PARTITIONS)}, "
        "`column:NAME` for a node for each value in a table's column, or a Flower Datasets "
        "partitioner as `module:name`.",
    )
    local_samples: Count = Field(
        0,
        description="How many training samples each node keeps. 0 keeps all.",
    )
    dirichlet_alpha: float = Field(
        0.5,
        gt=0,
        le=1e9,
        description="The concentration of the `dirichlet` partition. Lower is more non-IID.",
    )
    model: Annotated[str, _choice(MODELS)] = Field(
        "linear", description=f"The built-in model to train: {_listed(MODELS)}."
    )
    rounds: Annotated[int, BeforeValidator(values.rounds)] = Field(
        100,
        ge=1,
        le=values.MAX_ROUNDS,
        description="The number of training rounds. With `app`, the default is the app's own. "
        'Peers also take `"unlimited"`.',
    )
    init_model: Location = Field(
        "",
        description="A trained model from which the nodes start: a run's folder, its "
        "`models.safetensors`, or a module's weights as a safetensors file.",
    )
    consensus_steps: Annotated[
        Annotated[int, Field(ge=0, le=1000)] | Literal["auto"], BeforeValidator(values.auto)
    ] = Field(
        "auto",
        description="The exchanges without training that end the run, so that the nodes agree. "
        f"`auto` is {APP_CONSENSUS_STEPS} for an app on a graph, and otherwise 0.",
    )
    batch_size: Count = Field(
        32,
        description="The samples in each gradient step. 0 uses all.",
    )
    learning_rate: Annotated[
        Annotated[float, Field(gt=0)] | Literal["auto"], BeforeValidator(values.auto)
    ] = Field(
        "auto",
        description="The initial learning rate. `auto` suits the data and the model.",
    )
    schedule: Annotated[str, _choice([AUTO, *SCHEDULES])] = Field(
        "auto",
        description=f"How the learning rate decays: {_listed(SCHEDULES)}. `auto` uses the "
        "algorithm's default, and in an unlimited run `inverse-floor` in place of `inverse`.",
    )
    decay_rounds: Count = Field(
        500,
        description="The time scale of the learning rate's decay, in rounds. 0 keeps the rate "
        "constant.",
    )
    optimizer: Annotated[str, _choice(OPTIMISERS)] = Field(
        "sgd",
        description="Each node's optimiser: `sgd`, `adam` or `adamw`, as in `torch.optim`, or "
        "`task` for the one that your task makes.",
    )
    momentum: float = Field(
        0.0,
        ge=0,
        lt=1,
        description="The momentum of each node's optimiser, as in `torch.optim.SGD`.",
    )
    nesterov: bool = Field(False, description="Whether to use Nesterov momentum.")
    local_steps: int = Field(
        1,
        ge=1,
        le=1_000_000,
        description="A node's gradient steps in each round.",
    )
    l1: float = Field(
        0.0,
        ge=0,
        description="The weight of L1 regularisation, which is applied by a proximal step.",
    )
    weight_decay: float = Field(
        1e-4,
        ge=0,
        description="It adds `weight-decay * w` to the gradient, or with `adamw` is the "
        "decoupled decay.",
    )
    epsilon: Annotated[float, Field(ge=0.05, le=1000)] | Literal["off"] = Field(
        "off",
        description="The ε of the differential privacy that DP-SGD gives each node's samples.",
    )
    delta: float = Field(1e-6, ge=1e-20, lt=1, description="The δ of that guarantee.")
    clip_norm: float = Field(
        1.0,
        ge=1e-6,
        le=1e6,
        description="The norm to which DP-SGD clips each sample's gradient.",
    )
    private_rounds: Count = Field(
        0, description="The number of rounds that `epsilon` lasts for. 0 takes `rounds`."
    )
    eval_every: Count = Field(
        0,
        description="The rounds between evaluations. 0 takes a twentieth of the run.",
    )
    eval_samples: Count = Field(
        2000,
        description="The test samples in each evaluation but the last, which uses all. 0 always "
        "does.",
    )
    seed: int = Field(
        0,
        ge=0,
        lt=2**32,
        description="The seed of the run's random choices, except for the test split of your own "
        "data and what your code draws on a real device.",
    )
    device: Annotated[str, AfterValidator(values.device)] = Field(
        "cpu",
        description="Where a host stores and screens the models: `cpu`, `cuda` or `cuda:N`.",
    )
    hosts: Count = Field(
        0,
        description="How many SuperNodes share the nodes. 0 uses all.",
    )
    overlay: Annotated[str, _choice(["relay", "direct"])] = Field(
        "relay",
        description="How vectors travel between hosts: through Flower's server (`relay`), or from "
        "host to host (`direct`).",
    )
    certs: Location = Field(
        "",
        description="The `watcher` certificate folder on the SuperLink's machine, for `direct` "
        "devices.",
    )
    insecure: bool = Field(
        False,
        description="Whether the `direct` overlay on real devices runs unencrypted, without "
        "`certs`.",
    )
    round_timeout: Seconds = Field(
        60.0,
        description="The most seconds that a device waits for its neighbours in a round.",
    )
    round_grace: float = Field(
        1.0,
        ge=0,
        le=1e6,
        description="The seconds that a device waits for its last b neighbours.",
    )
    join_timeout: Seconds = Field(
        600.0,
        description="The seconds without enough neighbours after which a device gives up.",
    )
    when_short: Annotated[str, _choice(["stop", "wait", "continue"])] = Field(
        "stop",
        description="What a device does while it hears too few neighbours to screen: `stop`, "
        "`wait` or `continue`.",
    )
    round_interval: float = Field(
        0.0,
        ge=0,
        le=1e6,
        description="The fewest seconds that a round takes on real devices.",
    )
    staleness: Count = Field(
        0,
        description="How many rounds old a neighbour's vector may be on real devices. 0 keeps the "
        "devices synchronised.",
    )
    checkpoint_every: Count = Field(
        100, description="The rounds between checkpoints. 0 writes none."
    )
    resume: Location = Field(
        "",
        description="The results folder of a run to continue, with its own keys.",
    )
    out: Location = Field(
        "",
        description="A new or empty folder for the results, by default under `runs/`.",
    )
    data_format: int = Field(
        DATA_FORMAT,
        ge=1,
        le=DATA_FORMAT,
        description="The version of the rules by which your own data is prepared. In version 1, "
        "ids are features, and outliers and sentinels count in full. A schema has its own version.",
    )
    format: int = Field(
        FORMAT,
        ge=1,
        description="The version of the config format. In formats 1 and 2, the defaults are "
        "`bridge-t`, two Byzantine nodes and `data-format` 1. In format 1, `robust` and `detect` "
        "name methods that have been removed.",
    )

    def keys(self) -> dict[str, Any]:
        """Return the keys as a TOML file or Flower spells them."""
        return self.model_dump(by_alias=True) | (
            {"rounds": values.UNLIMITED} if self.unlimited else {}
        )

    @property
    def unlimited(self) -> bool:
        return self.rounds == values.MAX_ROUNDS

    @property
    def budget(self) -> Budget | None:
        if self.epsilon == "off":
            return None
        steps = (self.private_rounds or self.rounds) * self.local_steps
        return Budget(self.epsilon, self.delta, steps)

    @property
    def excludes(self) -> bool:
        return self.detect == "exclude"

    def schedule_for(self, algorithm: Algorithm) -> str:
        if self.schedule != AUTO:
            return self.schedule
        runs_out = self.unlimited and algorithm.schedule == "inverse"
        return "inverse-floor" if runs_out else algorithm.schedule


DEFAULTS = Config.model_validate({})
DEMO = {"algorithm": "bridge-t", "byzantine": 2, "attack": "gaussian"}
"""What the bundled app and the benchmarks run: BRIDGE under attack."""
OPERATIONAL_KEYS = frozenset(
    [
        "data-dir",
        "download",
        "eval-every",
        "eval-samples",
        "device",
        "hosts",
        "overlay",
        "certs",
        "insecure",
        "round-timeout",
        "round-grace",
        "join-timeout",
        "when-short",
        "round-interval",
        "checkpoint-every",
        "resume",
        "out",
        "format",
    ]
)
"""The keys that say where and how a run takes place, but not what it learns."""
FIELDS = {spelled(name): field for name, field in Config.model_fields.items()}


def make_config(*sources: Mapping[str, Any]) -> Config:
    """Validate keys from several sources, of which later ones win. Each has its own format."""
    keys = {k: v for source in sources for k, v in upgraded(normalised(source)).items()}
    if isinstance(version := keys.get("format"), int):
        refuse_later("This config", version)
    refuse_removed(keys)
    try:
        config = Config.model_validate(with_former_defaults(keys))
    except ValidationError as error:
        raise ConfigError(_explained(error, keys)) from None
    check_attack_is_named(every := config.keys())
    return config.model_copy(update=settled_attackers(every))


def normalised(source: Mapping[str, Any]) -> dict[str, Any]:
    """Return keys in their one spelling, with plain values."""
    keys = {}
    for name, value in source.items():
        if spelled(name) in keys:
            raise ConfigError(f"{spelled(name)} is given twice. Remove one of them.")
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        keys[spelled(name)] = value.item() if isinstance(value, np.generic) else value
    return keys


def _explained(error: ValidationError, keys: Mapping[str, Any]) -> str:
    problem = error.errors()[0]
    key = str(problem["loc"][0])
    if key not in FIELDS:
        if isinstance(keys[key], dict):
            return f"A config has no tables. Remove the line [{key:.60}], and keep its keys."
        return f"There is no key {key!r:.60}. {suggest(key, FIELDS)}"
    given = f"{key}={keys[key]!r:.60} is not valid."
    if problem["type"] == "value_error":
        return f"{given} {problem['ctx']['error']}"
    wanted = problem["msg"].replace("Input should be", "It must be").replace("a valid", "a")
    wanted = wanted.replace("a integer", "a whole number").replace("a boolean", "true or false")
    return f"{given} {wanted}; the default is {FIELDS[key].default!r}."
