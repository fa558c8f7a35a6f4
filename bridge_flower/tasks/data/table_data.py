"""Samples from tables: a feature for each column of numbers, and for each value of a text."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import ConfigError, Mask, suggest
from bridge_flower.tasks.data.assembly import numbered, places_among
from bridge_flower.tasks.data.own_data import MAX_BYTES
from bridge_flower.tasks.data.reading import ABSENT, REFUSE, Reading
from bridge_flower.tasks.data.samples import Samples
from bridge_flower.tasks.data.schema import MAX_VALUES, Schema
from bridge_flower.tasks.data.tables.columns import Column, has_decimal_comma
from bridge_flower.tasks.data.tables.header import folded, position
from bridge_flower.tasks.data.tables.sheets import Sheet, read_sheet

Layout = dict[str, list[str] | None]
"""The title of each column, with the values of a text, or with None for numbers."""

_STRICT = "is missing, and missing=refuse. Fill it, or remove the row"


@dataclass(frozen=True)
class Table:
    parts: dict[str, Samples]
    """All the features of a missing cell are NaN."""
    layout: Layout
    label: str
    ignored: list[str]
    warnings: list[str]

    @property
    def features(self) -> list[str]:
        return [
            name
            for title, values in self.layout.items()
            for name in ([title] if values is None else [f"{title}={value}" for value in values])
        ]

    @property
    def numeric(self) -> Mask:
        flags = ([True] if v is None else [False] * len(v) for v in self.layout.values())
        return np.array([flag for block in flags for flag in block])


def read_tables(files: Mapping[str, Path], how: Reading, schema: Schema | None = None) -> Table:
    """Read files with the same columns. They are the schema's, or all that are not ignored."""
    sheets = [read_sheet(path, how) for path in files.values()]
    source = sheets[0].path if len(sheets) == 1 else sheets[0].path.parent
    warnings = [warning for sheet in sheets for warning in sheet.warnings]
    kinds = _in_schema(sheets, schema, warnings) if schema else _in_files(sheets, how)
    (target, *columns), markers = _labelled(source, sheets, kinds, how, schema, warnings)
    decimal_comma = has_decimal_comma([target, *columns])
    layout: Layout = {}
    blocks, imputed, size = [], {}, 0
    for place, column in enumerate(columns):
        known = schema.columns[place] if schema else None
        title, values = known.name if known else column.title, None
        if column.readings:
            gaps, block = column.gaps(()), column.numbers(decimal_comma)[:, None]
            if known:
                column.check_thousands(block[:, 0], known.mean)
        else:
            values = list(known.values or ()) if known else _values(column, markers)
            codes = _codes(column, values, markers, how, warnings)
            gaps, block = codes < 0, codes[:, None] == np.arange(len(values))
        if gaps.any():
            if how.missing == REFUSE:
                raise column.error(gaps, _STRICT)
            imputed[title] = int(gaps.sum())
        layout[title] = values
        blocks.append(block.astype(np.float32))
        blocks[-1][gaps] = np.nan
        if (size := size + blocks[-1].nbytes) > MAX_BYTES:
            raise ConfigError(f"{source} has too many values of text. Ignore some columns.")
    if imputed:
        counts = (f"{count:,} in {title!r:.40}" for title, count in imputed.items())
        warnings.append(
            f"Missing cells of {source} are imputed with the training mean, "
            f"{sum(imputed.values()):,} in all: {_listed(counts)}."
        )
    x, y = np.hstack(blocks), target.numbers(decimal_comma) if target.readings else target.cells
    if schema and schema.target:
        target.check_thousands(y, schema.target.mean)
    ends = np.cumsum([len(sheet.lines) for sheet in target.sheets])[:-1]
    pieces = zip(files, np.split(x, ends), np.split(y[:, None], ends), strict=True)
    parts = {name: Samples(x, y, 1) for name, x, y in pieces}
    return Table(parts, layout, target.title, list(sheets[0].ignored.values()), warnings)


def _in_files(sheets: Sequence[Sheet], how: Reading) -> dict[str, bool | None]:
    """Return the label's column and the features', with False for those that are to be text."""
    first = sheets[0]
    for name, given in first.ignored.items():
        if name not in first.columns:
            mend = suggest(given, first.titles.values())
            raise ConfigError(f"{first.path} has no column {given!r:.40} to ignore. {mend:.300}")
    for sheet in sheets[1:]:
        if odd := (sheet.columns.keys() ^ first.columns.keys()) - first.ignored.keys():
            raise ConfigError(
                f"Only one of {first.path} and {sheet.path} has the column {min(odd)!r:.40}. "
                "Give every file the same columns, or ignore it."
            )
    if not (features := [n for n in first.columns if n not in {first.label, *first.ignored}]):
        raise ConfigError(f"{first.path} has no column to learn from, beside the label.")
    kinds: dict[str, bool | None] = dict.fromkeys([first.label, *features])
    for given in how.categorical:
        width = len(first.columns)
        name = folded(given) if how.header else position(first.path, "categorical", given, width)
        if name not in kinds:
            mend = suggest(given, (first.titles[name] for name in kinds))
            raise ConfigError(f"categorical: {first.path} has no column {given!r:.40}. {mend:.300}")
        kinds[name] = False
    return kinds


def _in_schema(
    sheets: Sequence[Sheet], schema: Schema, warnings: list[str]
) -> dict[str, bool | None]:
    """Return the label's column and the features', and whether each is numeric."""
    kinds: dict[str, bool | None] = {sheets[0].label: schema.numeric_labels}
    kinds |= {folded(column.name): column.values is None for column in schema.columns}
    for sheet in sheets:
        extra = [t for n, t in sheet.titles.items() if n not in kinds and n not in sheet.ignored]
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
            titles = _listed(f"{title!r:.40}" for title in extra)
            warnings.append(f"These columns of {sheet.path} are not in the schema: {titles}.")
    return kinds


def _labelled(
    source: Path,
    sheets: Sequence[Sheet],
    kinds: Mapping[str, bool | None],
    how: Reading,
    schema: Schema | None,
    warnings: list[str],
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
    columns = _without(columns, columns[0].gaps(markers - classes), how)
    if dropped := len(useless) - len(columns[0].cells):
        warnings.append(
            f"Rows of {source} with no label, or with nothing else, are left out: {dropped:,}."
        )
    if not (schema or columns[0].readings):
        for word in np.unique(columns[0].cells).tolist():
            if word.lower() in ABSENT and word.lower() not in ("none", "-"):
                warnings.append(
                    f"The label {word!r} in {source} is taken for a class. If it means that the "
                    "label is missing, empty those cells."
                )
    return columns, markers


def _without(columns: list[Column], dropped: Mask, how: Reading) -> list[Column]:
    if not dropped.any():
        return columns
    target = columns[0]
    if how.missing == REFUSE:
        has_label = target.cells[dropped.argmax()].lower() not in ABSENT
        raise columns[has_label].error(dropped, _STRICT)
    masks = np.split(dropped, np.cumsum([len(sheet.lines) for sheet in target.sheets])[:-1])
    sheets = [sheet.only(~mask) for sheet, mask in zip(target.sheets, masks, strict=True)]
    for sheet in sheets:
        if not len(sheet.lines):
            raise ConfigError(f"{sheet.path} has no row with both a label and something else.")
    return [Column(column.name, sheets, column.numeric) for column in columns]


def _values(column: Column, markers: Collection[str]) -> list[str]:
    present = ~column.gaps(markers)
    values = numbered(column.cells[present])[1]
    if len(values) > min(MAX_VALUES, max(2, len(present) // 2)):
        raise column.error(
            present,
            f"is one of {len(values):,} different texts, too many to learn from. "
            f"Set ignore={column.title!r:.40}",
        )
    return values


def _codes(
    column: Column, values: list[str], markers: Collection[str], how: Reading, warnings: list[str]
) -> NDArray[Any]:
    """Return each cell's place among the values, or -1 if it counts as missing."""
    gaps = column.gaps(set(markers) - {value.lower() for value in values})
    codes = np.where(gaps, -1, places_among(column.cells, values))
    if (unknown := (codes < 0) & ~gaps).any():
        if how.missing == REFUSE:
            raise column.error(unknown, "is not in the schema. Mend it, or make a new schema")
        remark = f"is not in the schema. Such cells count as missing: {unknown.sum():,}"
        warnings.append(str(column.error(unknown, remark)))
    return codes


def _listed(items: Iterable[str], most: int = 8) -> str:
    items = list(items)
    return ", ".join(items[:most]) + f", and {len(items) - most} more" * (len(items) > most)
