"""Which columns, rows and cells of some tables are learnt from."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bridge_flower.common import ConfigError, Mask, Vector, suggest
from bridge_flower.common.text import ABSENT, folded
from bridge_flower.data.reading import REFUSE, Reading
from bridge_flower.data.schema import Schema, Statistics
from bridge_flower.data.tables.columns import Column, has_decimal_comma
from bridge_flower.data.tables.header import position
from bridge_flower.data.tables.sentinels import emptied, holding, suspect_in
from bridge_flower.data.tables.sheets import Sheet

STRICT = "is missing, and missing=refuse. Fill it, or remove the row"
_NEVER_A_CLASS = {"?", "nan", "n/a", "#n/a"}

_ALWAYS_IDS = {
    "id",
    "ids",
    "uid",
    "uuid",
    "guid",
    "rowid",
    "userid",
    "identifier",
    "mrn",
    "unnamed",
}
_OFTEN_IDS = {
    *("index", "idx", "key", "no", "nr", "num", "number", "serial", "seq", "#", "code"),
    *("row", "record", "case", "sample", "patient", "subject", "participant", "customer", "user"),
}
_TIMES = {"year", "month", "week", "day", "date", "time", "hour", "minute", "second", "t", "age"}
_MANY, _COUNTED = 100, 30


class Selection(NamedTuple):
    target: Column
    columns: list[Column]
    markers: set[str]
    """The files' words for a missing cell."""
    decimal_comma: bool | None
    site: Column | None
    """The column of the first file that says which node holds each row."""
    as_is: set[str]
    left_out: list[str]
    """The titles of the ids and of the site's column."""


def select(
    source: Path, sheets: Sequence[Sheet], how: Reading, schema: Schema | None, warnings: list[str]
) -> Selection:
    first, count = sheets[0], sum(len(sheet.lines) for sheet in sheets)
    site = _site(first, how, schema)
    kinds = _in_schema(sheets, schema, site, warnings) if schema else _in_files(sheets, how, site)
    as_is = {_named(first, "as-is", given, how, bool(schema)) for given in how.as_is}
    sentinels = _sentinels(first, kinds, how, bool(schema))

    # Words go first, since they would spoil a column of numbers. Then -200 may still be -200,0.
    masks = {name: Column(name, sheets).holds(values) for name, values in sentinels.items()}
    columns, markers = _labelled(emptied(sheets, masks), kinds, how, schema)
    decimal_comma = has_decimal_comma(columns)
    numeric = (column for column in columns if column.name in sentinels and column.readings)
    others = {c.name: holding(c, sentinels[c.name], decimal_comma) for c in numeric}
    if any(mask.any() for mask in others.values()):
        columns, markers = _labelled(emptied(columns[0].sheets, others), kinds, how, schema)
    elif sentinels and not schema and not any(mask.any() for mask in masks.values()):
        warnings.append(f"No cell of {source} holds any of missing-values.")

    target, *columns = columns
    if dropped := count - len(target.cells):
        warnings.append(
            f"Rows of {source} with no label, or with nothing else, are left out: {dropped:,}."
        )
    for word in () if schema or target.readings else np.unique(target.cells).tolist():
        if word.lower() in ABSENT and word.lower() not in ("none", "-"):
            warnings.append(
                f"The label {word!r} in {source} is taken for a class. If it means that the "
                f"label is missing, set missing-values={f'{target.title}:{word}'!r}."
            )

    ids = [c for c in columns if how.screens and not schema and c.name not in as_is and _is_id(c)]
    if len(ids) == len(columns):
        raise ConfigError(
            f"{source} has no column to learn from: {ids[0].title!r:.40} looks like a row's id. "
            f"If it is a measurement, set as-is={ids[0].title!r:.40}."
        )
    warnings += (
        f"Column {column.title!r:.40} of {source} looks like a row's id, and is left out. If it is "
        f"a measurement, set as-is={column.title!r:.40}, and otherwise ignore it."
        for column in ids
    )
    left_out = [column.title for column in ids] + ([first.titles[site]] if site else [])
    columns = [column for column in columns if column.title not in left_out]
    sites = Column(site, target.sheets[:1], numeric=False) if site else None
    return Selection(target, columns, markers, decimal_comma, sites, as_is, left_out)


def check_sentinels(
    column: Column, numbers: Vector, known: Statistics | None, how: Reading, warnings: list[str]
) -> None:
    """Refuse a value that clearly stands for a missing cell, and warn of one that may."""
    if not (suspect := suspect_in(numbers, column.name == column.sheets[0].label)):
        return
    if known and abs(numbers[suspect.cells] - known.mean).min() <= 3 * known.deviation:
        return  # it is usual on other devices
    low, high = suspect.others
    values = ",".join(suspect.values)
    named = ",".join(f"{column.title:.40}:{value}" for value in suspect.values)
    error = column.error(
        suspect.cells,
        f"{'looks like' if suspect.clear else 'may be'} a sentinel for a missing value: "
        f"{suspect.cells.sum():,} cells hold {values}, and the others lie from {low:g} to "
        f"{high:g}. {'Make the schema with' if known else 'Set'} missing-values={values}, or "
        f"{named!r} for this column alone. If it is a measurement, set as-is={column.title!r:.40}",
    )
    if suspect.clear and how.screens:
        raise error
    warnings.append(str(error))


def _is_id(column: Column) -> bool:
    """Say whether a column of numbers names a row, and measures nothing.

    Go by the name and the number of different values, or else by their counting the rows.
    """
    if not column.readings:
        return False
    # With a mark for thousands, only one reading gives whole numbers.
    present = (numbers[~np.isnan(numbers)] for numbers in column.readings.values())
    numbers = next((each for each in present if not (each % 1).any()), ())
    if len(numbers) < 3:
        return False
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.title).casefold()
    words = re.findall(r"[^\W\d_]+|#", spaced) or [""]
    different = len(np.unique(numbers))
    if _ALWAYS_IDS & {words[0], words[-1]} and different > min(_MANY, len(numbers) / 2):
        return True
    if len(numbers) < _COUNTED or _TIMES & {word.removesuffix("s") for word in words}:
        return False
    if different == len(numbers) and (words[-1] in _OFTEN_IDS or np.ptp(numbers) < 1.5 * different):
        return True
    # Each file, or each site in a pooled table, may count its own rows.
    return bool((np.diff(numbers) == 1).mean() >= 0.9 and different >= _COUNTED)


def _named(sheet: Sheet, key: str, given: str, how: Reading, may_lack: bool = False) -> str:
    """Return the name of the column that a key gives."""
    name = folded(given) if how.header else position(sheet.path, key, given, len(sheet.columns))
    if name not in sheet.columns and not may_lack:
        mend = suggest(given, sheet.titles.values())
        raise ConfigError(f"{key}: {sheet.path} has no column {given!r:.40}. {mend:.300}")
    return name


def _site(sheet: Sheet, how: Reading, schema: Schema | None) -> str:
    if not how.site_column:
        return ""
    if (name := _named(sheet, "partition", how.site_column, how)) == sheet.label:
        raise ConfigError(
            f"partition: {how.site_column!r:.40} is the label. Use partition=one-class."
        )
    if schema and name in (folded(column.name) for column in schema.columns):
        raise ConfigError(
            f"partition: the schema has {how.site_column!r:.40} as a feature. Make it again with "
            "this partition."
        )
    return name


def _sentinels(
    sheet: Sheet, names: Iterable[str], how: Reading, may_lack: bool
) -> dict[str, set[str]]:
    """Return the key `missing-values` for each column that has any, in lower case."""
    found: dict[str, set[str]] = {name: set() for name in names}
    for entry in how.missing_values:
        given, _, value = entry.rpartition(":")
        only = given and _named(sheet, "missing-values", given, how, may_lack)
        for name in found.keys() & {only} if only else found:
            found[name].add(value.strip().lower())
    return {name: values for name, values in found.items() if values}


def _in_files(sheets: Sequence[Sheet], how: Reading, site: str) -> dict[str, bool | None]:
    """Return the label's column and the features', with False for those that are to be text."""
    first = sheets[0]
    for name, given in first.ignored.items():
        if name not in first.columns:
            mend = suggest(given, first.titles.values())
            raise ConfigError(f"{first.path} has no column {given!r:.40} to ignore. {mend:.300}")
    unread = {site, *first.ignored}
    for sheet in sheets[1:]:
        if odd := (sheet.columns.keys() ^ first.columns.keys()) - unread:
            raise ConfigError(
                f"Only one of {first.path} and {sheet.path} has the column {min(odd)!r:.40}. "
                "Give every file the same columns, or ignore it."
            )
    if not (features := [n for n in first.columns if n not in {first.label, *unread}]):
        raise ConfigError(f"{first.path} has no column to learn from, beside the label.")
    kinds: dict[str, bool | None] = dict.fromkeys([first.label, *features])
    for given in how.categorical:
        if (name := _named(first, "categorical", given, how)) in kinds:
            kinds[name] = False
    return kinds


def _in_schema(
    sheets: Sequence[Sheet], schema: Schema, site: str, warnings: list[str]
) -> dict[str, bool | None]:
    """Return the label's column and the features', and whether each is numeric."""
    kinds: dict[str, bool | None] = {sheets[0].label: schema.numeric_labels}
    kinds |= {folded(column.name): column.values is None for column in schema.columns}
    for sheet in sheets:
        extra = [t for n, t in sheet.titles.items() if n not in {site, *kinds, *sheet.ignored}]
        for column in schema.columns:
            if folded(column.name) not in sheet.columns:
                raise ConfigError(
                    f"{sheet.path} lacks the schema's column {column.name!r:.40}. Rename a column "
                    "to that, or add an empty one."
                )
        if extra and not schema.header:
            raise ConfigError(
                f"{sheet.path} has more columns than the schema, and no header to tell them by. "
                "Give it the schema's columns, in their order."
            )
        if extra:
            titles = listed(f"{title!r:.40}" for title in extra)
            warnings.append(f"These columns of {sheet.path} are not in the schema: {titles}.")
    return kinds


def _labelled(
    sheets: Sequence[Sheet], kinds: Mapping[str, bool | None], how: Reading, schema: Schema | None
) -> tuple[list[Column], set[str]]:
    """Return the columns without the rows that teach nothing, and the files' words for a gap."""
    columns = [Column(name, sheets, numeric) for name, numeric in kinds.items()]
    useless = columns[0].cells == ""
    if len(columns) > 2:  # as a footnote in the label's column is
        useless |= np.all([column.cells == "" for column in columns[1:]], axis=0)
    # These rows go first, since a row of totals or a note would spoil a column of numbers.
    columns = _without(columns, useless, how)
    markers = set(ABSENT) if schema else {word for column in columns for word in column.markers}
    classes = {name.lower() for name in schema.classes} if schema else set()
    unlabelled = markers | (_NEVER_A_CLASS if how.screens and columns[0].numeric is None else set())
    return _without(columns, columns[0].gaps(unlabelled - classes), how), markers


def _without(columns: list[Column], dropped: Mask, how: Reading) -> list[Column]:
    if not dropped.any():
        return columns
    target = columns[0]
    if how.missing == REFUSE:
        has_label = target.cells[dropped.argmax()].lower() not in ABSENT
        raise columns[has_label].error(dropped, STRICT)
    masks = np.split(dropped, np.cumsum([len(sheet.lines) for sheet in target.sheets])[:-1])
    sheets = [sheet.only(~mask) for sheet, mask in zip(target.sheets, masks, strict=True)]
    for sheet in sheets:
        if not len(sheet.lines):
            raise ConfigError(f"{sheet.path} has no row with both a label and something else.")
    return [Column(column.name, sheets, column.numeric) for column in columns]


def listed(items: Iterable[str], most: int = 8) -> str:
    items = list(items)
    return ", ".join(items[:most]) + f", and {len(items) - most} more" * (len(items) > most)
