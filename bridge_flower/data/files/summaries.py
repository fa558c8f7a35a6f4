"""Making a schema: from one device's files, or by merging the schemas of several devices."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import ConfigError
from bridge_flower.common.text import ABSENT, folded, plain_text
from bridge_flower.data.assembly import MAX_CLASSES
from bridge_flower.data.curvature import HEADROOM, row_limit, worst_curvature
from bridge_flower.data.files.aligned import split_files
from bridge_flower.data.files.paths import read_files
from bridge_flower.data.reading import Reading
from bridge_flower.data.scaling import REACH, Bulk, Moments, moments, moments_of, rescaled, scale_of
from bridge_flower.data.schema import CLASS, MAX_VALUES, Addition, Schema, Statistics
from bridge_flower.data.tables.features import Table

_ALIKE = ("kind", "problem", "header", "standardise", "white", "outputs", "image_size")
_JOINED = ("ignore", "as_is", "missing_values")


def summarise(path: Path, how: Reading) -> tuple[Schema, Sequence[str]]:
    """Return the schema of some files, and any warnings. It holds counts and means, but no row."""
    files = read_files(path, how)
    data = split_files(path, files, how.problem, how.test_share)
    schema = Schema.model_construct(
        format=how.data_format,
        kind=files.kind,
        rows=len(data.train),
        classes=data.legend.get("classes", []),
    )
    if table := files.table:
        y = data.train.labels
        found = moments_of(data, table.clippable & (how.screens and how.standardise))
        about = {
            "label": table.label,
            "ignore": table.ignored,
            "as_is": sorted(table.as_is),
            "missing_values": list(how.missing_values),
            "header": bool(how.header),
            "standardise": how.standardise,
            "columns": list(_columns(table, data.train.inputs, found)),
            "target": None if data.classes else _numbers(table.label, y, moments(y), 0),
        }
        data = rescaled(data, schema.model_copy(update=about).scaling())
    else:
        about = {
            "shape": list(data.shape),
            "white": data.train.white,
            "outputs": 1 if data.classes else data.outputs,
            "image_size": how.image_size * (files.kind == "images"),
        }
    shards = list(data.owners.values()) or [np.arange(len(data.train))]
    limit = row_limit(data.train) if how.screens else math.inf
    about["curvature"] = tuple(worst_curvature(data.train, shards, limit))
    about["row_limit"] = limit if limit < math.inf else None
    return schema.model_copy(update=about), data.warnings


def merge(schemas: Mapping[str, Schema]) -> Schema:
    """Return the schema of all the devices' data together, given that of each under its name."""
    (name, first), *others = schemas.items()
    if not others:
        return first
    for other in (other for other, schema in schemas.items() if schema.growth):
        raise ConfigError(f"{other} has grown, and a merge would move its places. Use --grow.")
    for other, schema in others:
        _check_alike(name, first, other, schema)
    parts = list(schemas.values())
    by_name = {at: {folded(c.name): c for c in schema.columns} for at, schema in schemas.items()}
    update: dict[str, Any] = {
        "rows": sum(schema.rows for schema in parts),
        "classes": _classes(parts),
        "format": max(schema.format for schema in parts),
        **{key: sorted({n for schema in parts for n in getattr(schema, key)}) for key in _JOINED},
        "shape": max(schema.shape for schema in parts),  # colour, if any images are
        "columns": [
            _pooled({at: columns[key] for at, columns in by_name.items()}) for key in by_name[name]
        ],
    }
    if first.target:
        update["target"] = _pooled({at: s.target for at, s in schemas.items() if s.target})
    merged = first.model_copy(update=update)
    whole, single, limit = np.max([_under(merged, schema) for schema in parts], axis=0).tolist()
    curvature = (min(whole, limit), min(single, limit)) if limit else (whole, single)
    return merged.model_copy(update={"curvature": curvature, "row_limit": limit or None})


def additions_in(schema: Schema, name: str, other: Schema) -> list[Addition]:
    """Return the classes and values of another schema, which must be of the same data otherwise."""
    _check_alike("The run's schema", schema, name, other)
    theirs = {folded(column.name): column for column in other.columns}
    found = [(CLASS, each) for each in other.classes]
    for ours in schema.columns:
        column = theirs[folded(ours.name)]
        values = other.values_of(column)
        if ours.values is not None and not column.count:
            found += [(ours.name, value) for value in values]
        elif ours.values is not None or any(value.lower() not in ABSENT for value in values):
            was, now = ("numbers", "text")[:: 1 if ours.values is None else -1]
            mend = "Mend the text" if was == "numbers" else "Make that with it as categorical"
            raise ConfigError(
                f"Column {ours.name!r:.40} holds {was} in the run's schema, and {now} in {name}. "
                f"{mend}."
            )
    return found


def _columns(table: Table, x: NDArray[Any], found: Moments) -> Iterator[Statistics]:
    start = 0
    for title, values in table.layout.items():
        block = x[:, start : (start := start + (1 if values is None else len(values)))]
        if values is None:
            yield _numbers(title, block, found, start - 1)
        else:
            counts = (block == 1).sum(axis=0).tolist()
            yield Statistics(name=title, values=dict(zip(values, counts, strict=True)))


def _numbers(name: str, column: NDArray[Any], found: Moments, place: int) -> Statistics:
    return Statistics(
        name=name,
        count=int((~np.isnan(column)).sum()),
        mean=float(found.mean[place]),
        deviation=float(found.deviation[place]),
        bulk=found.bulks.get(place),
    )


def _check_alike(name: str, first: Schema, other: str, schema: Schema) -> None:
    def described(of: Schema) -> dict[str, Any]:
        shape = of.shape[1:] if of.kind == "images" else of.shape
        return {key: getattr(of, key) for key in _ALIKE} | {
            "label": folded(of.label),
            "shape": shape,
        }

    ours, theirs = described(first), described(schema)
    for key in ours:
        if ours[key] != theirs[key]:
            raise ConfigError(
                f"{name} has {key} {ours[key]!r:.40}, and {other} has {theirs[key]!r:.40}. Make "
                "both from the same kind of data and with the same keys, problem among them."
            )
    if odd := {folded(c.name) for c in first.columns} ^ {folded(c.name) for c in schema.columns}:
        raise ConfigError(
            f"Only one of {name} and {other} has the column {min(odd)!r:.40}. Ignore it there, "
            "or give the other an empty column of that name."
        )


def _classes(schemas: Sequence[Schema]) -> list[str]:
    names = {plain_text(name): name for schema in reversed(schemas) for name in schema.classes}
    if len(names) > MAX_CLASSES:
        raise ConfigError(f"There are over {MAX_CLASSES:,} classes. Check label and problem.")
    if all(schema.numeric_labels for schema in schemas):
        return sorted(names.values(), key=float)
    return [names[key] for key in sorted(names)]


def _pooled(columns: Mapping[str, Statistics]) -> Statistics:
    name = next(iter(columns.values())).name
    numeric = {at: column for at, column in columns.items() if column.values is None}
    if not numeric:
        spellings: dict[str, str] = {}
        counts: dict[str, int] = {}
        for column in columns.values():
            for value, count in (column.values or {}).items():
                value = spellings.setdefault(plain_text(value), value)
                counts[value] = counts.get(value, 0) + count
        if len(counts) > MAX_VALUES:
            raise ConfigError(f"Column {name!r:.40} has over {MAX_VALUES} texts. Ignore it.")
        return Statistics(name=name, values=counts)
    for at, column in columns.items():
        if texts := [value for value in column.values or () if value.lower() not in ABSENT]:
            raise ConfigError(
                f"Column {name!r:.40} holds numbers in {next(iter(numeric))}, and text such as "
                f"{texts[0]!r:.40} in {at}. Make the first again with "
                f"categorical={name!r:.40}, or mend the text."
            )
    count = sum(column.count for column in numeric.values())
    mean = math.fsum(c.count * c.mean for c in numeric.values()) / max(1, count)
    squares = math.fsum(c.count * (c.deviation**2 + (c.mean - mean) ** 2) for c in numeric.values())
    deviation, bulk = (squares / max(1, count)) ** 0.5, _pooled_bulk(list(numeric.values()))
    return Statistics(name=name, count=count, mean=mean, deviation=deviation, bulk=bulk)


def _pooled_bulk(columns: Sequence[Statistics]) -> Bulk | None:
    """It covers the bulk of every device. Outliers are kept if the label follows them on any."""
    if not any(column.bulk and column.count for column in columns):
        return None
    lows, highs, outliers = zip(*(_bulk(column) for column in columns if column.count), strict=True)
    return Bulk(min(lows), max(highs), max(outliers, key=["none", "clipped", "kept"].index))


def _bulk(column: Statistics) -> Bulk:
    radius = REACH * column.deviation
    return column.bulk or Bulk(column.mean - radius, column.mean + radius, "none")


def _under(merged: Schema, part: Schema) -> list[float]:
    """Estimate a device's curvature and row limit, once its features have the new scaling."""
    stretches, shift = [1.0], 0.0
    pooled = {folded(column.name): column for column in merged.columns}
    for column in part.columns if part.standardise else ():
        new = pooled[folded(column.name)]
        if column.count and (scale := scale_of(new.deviation, new.bulk)):
            # Outliers that are not clipped add little, under the row limit.
            is_kept = column.bulk and column.bulk.outliers == "kept"
            spread = min(column.deviation, _bulk(column).deviation) if is_kept else column.deviation
            stretches.append(max(1, spread / scale))
            shift = math.hypot(shift, (column.mean - new.mean) / scale)
    before = np.array([*part.curvature, part.row_limit or 0])
    after = max(stretches) ** 2 * before
    if part.row_limit:  # a few stretched features add only their gain in variance
        gain = sum(stretch**2 - 1 for stretch in stretches)
        after = np.minimum(after, before + np.array([gain, math.inf, HEADROOM * gain]))
    channels = merged.shape[0] / part.shape[0] if part.kind == "images" else 1
    return list(channels * (np.sqrt(after) + shift) ** 2 * (before > 0))
