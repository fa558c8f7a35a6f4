"""Files read by a schema, so that their features and classes are those of every other device."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bridge_flower.common import ConfigError, Mask, Vector
from bridge_flower.data.assembly import joined_labels, labels_of, places_among, split
from bridge_flower.data.files.paths import Files, read_files
from bridge_flower.data.reading import Reading
from bridge_flower.data.samples import Dataset
from bridge_flower.data.scaling import rescaled, scale_of
from bridge_flower.data.schema import Schema

_GOLDEN = (5**0.5 - 1) / 2
_FAR = 10


def read_aligned(
    path: Path, how: Reading, schema: Schema, scaling: Mapping[str, Vector] | None = None
) -> Dataset:
    """A table's `scaling` is by default the schema's."""
    files = read_files(path, reading_by(schema, how), schema)
    data = split_files(path, files, schema.problem, how.test_share, schema.classes)
    return in_form_of(schema, path, files, data, scaling)


def in_form_of(
    schema: Schema,
    path: Path,
    files: Files,
    data: Dataset,
    scaling: Mapping[str, Vector] | None = None,
) -> Dataset:
    """Scale the data set that was made of some files, or refuse one that does not fit."""
    data = replace(data, row_limit=schema.row_limit or math.inf)
    if files.table:
        if not files.table.features:
            raise ConfigError("Every column of the schema is empty. Make it from other data.")
        warnings = [*data.warnings, *_far_off(path, data, schema)]
        scaling = schema.scaling() if scaling is None else scaling
        return replace(rescaled(data, scaling), warnings=warnings)
    found = _form(list(data.shape), data.train.white, 1 if data.classes else data.outputs)
    if found != (wanted := _form(schema.shape, schema.white, schema.outputs)):
        mend = " Make the schema with image-size, such as 64." * (schema.kind == "images")
        raise ConfigError(f"{path} has {found}, and the schema has {wanted}.{mend}")
    return data


def reading_by(schema: Schema, how: Reading) -> Reading:
    if len(schema.classes) == 1:
        raise ConfigError("The schema has one class. Make it from data that has all the classes.")
    fixed = ("label", "ignore", "as_is", "missing_values", "header", "image_size")
    keys = {key: getattr(schema, key) for key in fixed}
    return replace(how, data_format=schema.first.format, **keys)


def split_files(
    path: Path, files: Files, problem: str, test_share: float, classes: list[str] | None = None
) -> Dataset:
    """Join a device's files, under the given classes or else under those that they hold."""
    y, names = labels_of(path, joined_labels(path, files.parts), problem)
    if classes:
        places = places_among(np.array(names), classes)
        if (places < 0).any():
            raise ConfigError(
                f"{path} has the label {names[places.argmin()]!r:.40}, and the schema's classes "
                f"are {classes!s:.200}. Mend or remove those samples, or make a new schema."
            )
        y, names = places[y], classes
    data = split(files.parts, y, names, partial(held_in_turn, share=test_share))
    if not len(data.train):
        raise ConfigError(f"{path} has only a test file. Add one to train on.")
    return files.named(data)


def held_in_turn(count: int, share: float) -> Mask:
    """Spread the test rows evenly, so that rows added at the end move none of the others."""
    return np.arange(count) * _GOLDEN % 1 >= 1 - share


def _form(shape: list[int], white: int, outputs: int) -> str:
    labels = f" with {outputs} labels each" * (outputs != 1)
    return f"samples of shape {shape} in {'bytes' if white > 1 else 'real numbers'}{labels}"


def _far_off(path: Path, data: Dataset, schema: Schema) -> Iterator[str]:
    """Another unit, or a thousands mark read as a decimal point, moves a whole column."""
    if not schema.standardise:
        return
    features = dict(zip(data.legend["features"], data.train.inputs.T, strict=True))
    columns = [(c, features[c.name]) for c in schema.columns if c.values is None]
    for column, values in columns + ([(schema.target, data.train.labels)] if schema.target else []):
        median = float(np.median(np.where(np.isnan(values), column.mean, values)))
        distance = abs(median - column.mean) / (scale_of(column.deviation, column.bulk) or 1)
        if distance <= _FAR or (column.bulk and column.bulk.low <= median <= column.bulk.high):
            continue
        problem = (
            f"Column {column.name!r:.40} of {path} lies {distance:,.0f} deviations from the "
            "schema's mean. Check its unit, or make a new schema that includes this data."
        )
        if column.bulk:  # most of its values would be clipped, or their rows hardly count
            raise ConfigError(problem)
        yield problem
