"""Growing a schema by classes and values of text. All that it had keeps its place and scaling."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from bridge_flower.common import ConfigError, Vector, suggest
from bridge_flower.common.text import folded, plain_text
from bridge_flower.data.assembly import MAX_CLASSES
from bridge_flower.data.own_data import MAX_BYTES
from bridge_flower.data.samples import Dataset, Samples
from bridge_flower.data.schema import CLASS, MAX_VALUES, Addition, Schema, load_schema
from bridge_flower.data.tables.selection import listed


def grown(schema: Schema, additions: Iterable[Addition]) -> Schema:
    """Return a schema with those of the additions that it lacks."""
    known = {c.name: set(map(plain_text, schema.values_of(c))) for c in schema.texts}
    known[CLASS], new = set(map(plain_text, schema.classes)), []
    numeric = schema.numeric_labels
    for column, value in additions:
        column = column and _text_column(schema, column)
        value = value.strip() if column else _class_name(schema, value.strip(), numeric)
        if not value:
            raise ConfigError("A class or a value cannot be empty.")
        if plain_text(value) not in known[column]:
            known[column].add(plain_text(value))
            new.append((column, value))
        if len(known[column]) > (most := MAX_VALUES if column else MAX_CLASSES):
            what = f"values in {column!r:.40}" if column else "classes"
            raise ConfigError(f"The schema would have over {most:,} {what}. Add fewer.")
    return load_schema(schema.with_only(schema.added + new).text()) if new else schema


def described(additions: Iterable[Addition]) -> str:
    return listed(f"{v!r:.40} in {c!r:.40}" if c else f"the class {v!r:.40}" for c, v in additions)


def grown_data(data: Dataset, before: Schema, after: Schema) -> Dataset:
    """Return samples that were read by one schema as another has them, without reading again."""
    places = {name: place for place, name in enumerate(after.classes)}
    labels = np.array([places[name] for name in before.classes], np.int64)
    features = {value: after.width - n for n, value in enumerate(after.added_values[::-1], 1)}
    columns = [*range(before.first.width), *map(features.__getitem__, before.added_values)]

    def samples(part: Samples) -> Samples:
        x = part.inputs
        if before.added_values != after.added_values:
            if len(x) * after.width * x.itemsize > MAX_BYTES:
                raise ConfigError(f"The data would take over {MAX_BYTES // 2**30} GiB.")
            x = np.zeros((len(x), after.width), x.dtype)
            x[:, columns] = part.inputs
        return Samples(x, labels[part.labels] if after.classes else part.labels, part.white)

    legend = dict(data.legend) | ({"classes": after.classes} if after.classes else {})
    scaling: Mapping[str, Vector] = data.scaling
    if after.added_values:
        legend["features"] = legend["features"][: before.first.width] + after.added_features
        scaling = after.scaling()
    train = samples(data.train)
    return replace(
        data,
        train=train,
        test=train if data.test is data.train else samples(data.test),
        trusted=data.trusted and samples(data.trusted),
        classes=len(after.classes),
        legend=legend,
        scaling=scaling,
    )


def _text_column(schema: Schema, title: str) -> str:
    names = {folded(column.name): column.name for column in schema.texts}
    if folded(title) not in names:
        raise ConfigError(
            f"The schema has no column of text called {title!r:.40}, and only those can gain a "
            f"value. {suggest(title, list(names.values())[:20]) * bool(names)}".strip()
        )
    return names[folded(title)]


def _class_name(schema: Schema, name: str, numeric: bool) -> str:
    """A table reads its labels as numbers if all the classes are, and so would read them anew."""
    if not schema.classes:
        raise ConfigError("The schema is of a regression, which has no classes.")
    if not numeric or schema.kind == "images":
        return name
    try:
        number = float(name)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ConfigError(f"The schema's classes are numbers, and {name!r:.40} is not one.")
    return name if name in schema.classes else f"{number:.15g}"
