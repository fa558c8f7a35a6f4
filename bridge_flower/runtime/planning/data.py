"""From a config to its samples, and each node's share of them."""

from collections.abc import Hashable, Sequence
from dataclasses import fields, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bridge_flower.common import (
    ConfigError,
    Indices,
    Purpose,
    refuse_if_not_installed,
    spelled,
    stream,
)
from bridge_flower.common.text import folded
from bridge_flower.data.assembly import MULTI_LABEL, MULTI_OUTPUT, REGRESSION
from bridge_flower.data.datasets import DATASETS, load_dataset
from bridge_flower.data.partitions import PARTITIONS, partition, partition_by
from bridge_flower.data.reading import BY_COLUMN, Reading
from bridge_flower.data.samples import Dataset
from bridge_flower.data.schema import Schema, load_schema
from bridge_flower.data.trusted import names_a_path
from bridge_flower.runtime.config.keys import DEFAULTS, Config
from bridge_flower.tasks.kinds import kind_of

if TYPE_CHECKING:
    from bridge_flower.data.fresh.source import Source

_STRATA = 10
_FEW_SITES = 12
"""Among so few, the default random graph seldom gives each enough neighbours to screen."""
_IN_A_SCHEMA = ("header", "standardise", "image_size", "problem")
_FOR_READING = [field.name for field in fields(Reading)]


def load_data(config: Config, own_data: str = "") -> Dataset:
    """Load the samples to train and to test on, and those of a trusted file."""
    if config.problem in (MULTI_LABEL, MULTI_OUTPUT):  # each sample has a row of labels
        config = config.model_copy(update={"problem": REGRESSION})
    return with_trusted_file(config, _train_and_test(config, own_data))


def source_of(config: Config, own_data: str, window: int) -> "Source":
    """Return what reads a peer's own files, again and again."""
    from bridge_flower.data.fresh.source import Source

    schema = load_schema(config.data_schema) if config.data_schema else None
    classes = 0 if config.problem in (REGRESSION, MULTI_LABEL, MULTI_OUTPUT) else config.classes
    how = replace(reading_of(config), partition="")
    return Source(Path(own_data), how, schema, classes, window)


def with_trusted_file(config: Config, data: Dataset) -> Dataset:
    if not names_a_path(config.trusted):
        return data
    from bridge_flower.data.files.summaries import summarise
    from bridge_flower.data.files.trusted import with_trusted

    how, schema = reading_of(config), None
    if config.data_schema:
        schema = load_schema(config.data_schema)
    elif "features" in data.legend:  # a table
        schema, _ = summarise(Path(config.dataset), how)
    return with_trusted(data, Path(str(config.trusted)), how, schema)


def _train_and_test(config: Config, own_data: str) -> Dataset:
    """Load a device's own files, or else the task's data, or else the config's data set."""
    if config.partition.startswith(BY_COLUMN) and config.dataset in DATASETS and not own_data:
        raise ConfigError(f"partition={config.partition} needs a table of your own as dataset.")
    if config.data_schema:
        return _by_schema(config, own_data)
    if own_data:
        from bridge_flower.data.files.paths import read_unaligned

        return read_unaligned(Path(own_data), 0 if config.problem == REGRESSION else config.classes)
    if config.classes != DEFAULTS.classes:
        raise ConfigError("classes is for the devices' own data files. Leave it out.")
    if read := kind_of(config).own_reader(config):
        if config.dataset != DEFAULTS.dataset:
            raise ConfigError(f"Task {config.task} has data of its own. Leave dataset out.")
        return read()
    if config.dataset not in DATASETS:
        from bridge_flower.data.files.paths import read_dataset

        return read_dataset(Path(config.dataset), reading_of(config))
    if config.problem == REGRESSION:
        raise ConfigError(f"The labels of {config.dataset} are classes. Leave problem out.")
    try:
        return load_dataset(config.dataset, config.data_dir, config.download)
    except ModuleNotFoundError as error:
        refuse_if_not_installed(error, f"Fetching or decoding {config.dataset}")
        raise


def with_nodes_of_data(config: Config) -> Config:
    """Unless `nodes` is set, each site is a node, and by default a few sites are all linked."""
    given = config.model_fields_set
    if "nodes" in given or not (count := _owners(config)):
        return config
    if count <= _FEW_SITES and not given & {"topology", "edge_probability"}:
        config = config.model_copy(update={"topology": "complete"})
    return config.model_copy(update={"nodes": count})


def _owners(config: Config) -> int:
    """Return how many files or sites the data has for nodes, if it has any and is at hand."""
    if config.dataset in DATASETS:
        return 0
    from bridge_flower.data.files.paths import node_files

    if not (path := Path(config.dataset)).exists() or not config.partition.startswith(BY_COLUMN):
        return node_files(path)
    keys = {key: getattr(config, key) for key in ("dataset", "data_schema", *_FOR_READING)}
    stats = (file.stat() for file in [path, *path.glob("*")] if file.exists())
    stamps = tuple((stat.st_ino, stat.st_ctime_ns, stat.st_size) for stat in stats)
    return _sites(DEFAULTS.model_copy(update=keys), stamps)


@lru_cache(maxsize=4)
def _sites(config: Config, stamps: Hashable) -> int:
    """A sweep plans many cells on one table. The files' `stamps` tell when it has changed."""
    return len(load_data(config).owners)


def reading_of(config: Config) -> Reading:
    keys = {key: getattr(config, key) for key in _FOR_READING}
    for key in ("ignore", "categorical", "as_is", "missing_values"):
        keys[key] = [name for name in keys[key].split(",") if name.strip()]
    return Reading(**keys)


def settled_by_schema(config: Config) -> dict[str, object]:
    """The schema's content takes the place of its path, and so travels with the config."""
    check_agrees(config, schema := load_schema(config.data_schema))
    return {"data_schema": schema.text(), "problem": schema.problem}


def check_agrees(config: Config, schema: Schema) -> None:
    """Refuse a key for reading data that says something else than the schema does."""
    fixed: dict[str, Any] = {
        **{key: getattr(schema, key) for key in _IN_A_SCHEMA},
        "label": folded(schema.label),
        "classes": len(schema.classes),
    }
    given = {"label": folded(config.label)}
    for key in ("ignore", "as_is", "missing_values"):  # a schema may hold more, once it is merged
        fixed[key] = sorted(getattr(schema, key))
        spell = str.strip if key == "missing_values" else folded
        if set(map(spell, getattr(reading_of(config), key))) <= set(map(spell, fixed[key])):
            given[key] = fixed[key]
    numeric = {folded(column.name) for column in schema.columns if column.values is None}
    if both := numeric & set(map(folded, reading_of(config).categorical)):
        raise ConfigError(
            f"The schema has numbers in {min(both)!r:.40}. Make it again with this categorical."
        )
    for key, value in fixed.items():
        asked = getattr(config, key)
        if asked != getattr(DEFAULTS, key) and given.get(key, asked) != value:
            raise ConfigError(
                f"{spelled(key)} is {asked!r:.60}, but the schema has {value!r:.60}. Leave the key "
                "out, or make a new schema with it."
            )


def partition_rows(config: Config, data: Dataset, names: Sequence[Hashable]) -> list[Indices]:
    """Return the training rows of each node."""
    if data.owners:
        return _by_owner(config, data, names)
    labels = data.train.labels
    if not data.classes:  # a regression's classes are the tenths of its range of labels
        labels = labels[:, 0].argsort(kind="stable").argsort() * _STRATA // len(labels)
    if config.partition not in PARTITIONS:
        return partition_by(config.partition, labels, config.nodes)
    rng = stream(config.seed, Purpose.PARTITION)
    return partition(config.partition, labels, config.nodes, config.dirichlet_alpha, rng)


def node_rows(
    config: Config, names: Sequence[Hashable], is_own: bool, data: Dataset
) -> list[Indices]:
    """Return `local-samples` of each node's training rows, or of a device's own."""
    whole = [np.arange(len(data.train))]
    shards = whole if is_own else partition_rows(config, data, names[: config.nodes])
    if not (wanted := config.local_samples):
        return shards
    if wanted > (least := min(map(len, shards))):
        raise ConfigError(f"local-samples={wanted}, but a node has only {least}. Lower it.")
    return [
        np.sort(stream(config.seed, Purpose.PARTITION, node, 1).permutation(rows)[:wanted])
        for node, rows in enumerate(shards)
    ]


def _by_schema(config: Config, own_data: str) -> Dataset:
    from bridge_flower.data.files.aligned import read_aligned

    if not own_data and config.dataset in DATASETS:
        raise ConfigError(
            "data-schema needs your own files. Give a device its data (a peer's --data), or a "
            "simulation its dataset."
        )
    path, schema = Path(own_data or config.dataset), load_schema(config.data_schema)
    how = reading_of(config)
    return read_aligned(path, replace(how, partition="") if own_data else how, schema)


def _by_owner(config: Config, data: Dataset, names: Sequence[Hashable]) -> list[Indices]:
    by_column = config.partition.startswith(BY_COLUMN)
    if config.partition != DEFAULTS.partition and not by_column:
        raise ConfigError(f"{config.dataset} has a file for each node. Leave partition out.")
    what = f"{config.partition.removeprefix(BY_COLUMN)!r:.40} value" if by_column else "file"
    if len(data.owners) != len(names):
        raise ConfigError(
            f"{config.dataset} has {what}s for {len(data.owners)} nodes, and the graph has "
            f"{len(names)}. Set nodes={len(data.owners)}, or change the graph."
        )
    for spell in (str, spelled):
        owners = {spell(file): rows for file, rows in data.owners.items()}
        if len(owners) == len(names) and owners.keys() == {spell(str(name)) for name in names}:
            return [owners[spell(str(name))] for name in names]
    if all(isinstance(name, int) for name in names):
        return list(data.owners.values())
    lacking = next(name for name in names if str(name) not in data.owners)
    raise ConfigError(f"{config.dataset} has no {what} named after node {lacking!r:.40}.")
