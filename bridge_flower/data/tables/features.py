"""Samples from tables: a feature for each column of numbers, and for each value of a text."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import ConfigError, Mask
from bridge_flower.common.text import folded
from bridge_flower.data.assembly import SITE, in_natural_order, numbered, places_among
from bridge_flower.data.own_data import MAX_BYTES, TRAIN
from bridge_flower.data.reading import REFUSE, Reading
from bridge_flower.data.samples import Samples
from bridge_flower.data.schema import MAX_VALUES, Addition, Schema
from bridge_flower.data.tables.columns import Column
from bridge_flower.data.tables.selection import STRICT, check_sentinels, listed, select
from bridge_flower.data.tables.sheets import Sheet

UNKNOWN = "is not in the schema. Such cells count as missing"

Layout = dict[str, list[str] | None]
"""The title of each column, with the values of a text, or with None for numbers."""


@dataclass(frozen=True)
class Table:
    parts: dict[str, Samples]
    """All the features of a missing cell are NaN."""
    layout: Layout
    label: str
    ignored: list[str]
    as_is: set[str]
    warnings: list[str]
    texts: list[Column]
    """The columns of text, as they are written."""
    added: list[str]
    """The features that a schema has gained, which follow those of the layout."""

    @property
    def features(self) -> list[str]:
        return [
            name
            for title, values in self.layout.items()
            for name in ([title] if values is None else [f"{title}={value}" for value in values])
        ] + self.added

    @property
    def numeric(self) -> Mask:
        flags = ([True] if v is None else [False] * len(v) for v in self.layout.values())
        return np.array([flag for block in flags for flag in block] + [False] * len(self.added))

    @property
    def clippable(self) -> Mask:
        return self.numeric & [folded(name) not in self.as_is for name in self.features]


def read_tables(files: Mapping[str, Sheet], how: Reading, schema: Schema | None = None) -> Table:
    """Read files with the same columns. They are the schema's, or all that are not ignored."""
    sheets = list(files.values())
    source = sheets[0].path if len(sheets) == 1 else sheets[0].path.parent
    warnings = [warning for sheet in sheets for warning in sheet.warnings]
    target, columns, markers, decimal_comma, site, as_is, left_out = select(
        source, sheets, how, schema, warnings
    )
    layout: Layout = {}
    blocks, added, imputed, size = [], dict[Addition, NDArray[Any]](), {}, 0
    for place, column in enumerate(columns):
        known = schema.columns[place] if schema else None
        title, values = known.name if known else column.title, None
        if column.readings:
            gaps, block = column.gaps(()), column.numbers(decimal_comma)[:, None]
            if known:
                column.check_thousands(block[:, 0], known.mean)
            if column.name not in as_is:
                check_sentinels(column, block[:, 0], known, how, warnings)
        else:
            values = schema.values_of(known) if schema and known else _values(column, markers)
            codes = _codes(column, values, markers, how, warnings)
            gaps, block = codes < 0, codes[:, None] == np.arange(len(values))
        if gaps.any():
            if how.missing == REFUSE:
                raise column.error(gaps, STRICT)
            imputed[title] = int(gaps.sum())
        block = block.astype(np.float32)
        block[gaps] = np.nan
        if (size := size + block.nbytes) > MAX_BYTES:
            raise ConfigError(f"{source} has too many values of text. Ignore some columns.")
        if known and values:
            first = len(known.values or ())
            added |= {(title, values[at]): block[:, at, None] for at in range(first, len(values))}
            values, block = values[:first], block[:, :first]
        layout[title] = values
        blocks.append(block)
    blocks += [added[value] for value in schema.added_values] if schema else []
    if imputed:
        counts = (f"{count:,} in {title!r:.40}" for title, count in imputed.items())
        warnings.append(
            f"Missing cells of {source} are imputed with the training mean, "
            f"{sum(imputed.values()):,} in all: {listed(counts)}."
        )
    x, y = np.hstack(blocks), target.numbers(decimal_comma) if target.readings else target.cells
    if schema and schema.target:
        target.check_thousands(y, schema.target.mean)
    if target.readings and target.name not in as_is and not (schema and schema.classes):
        check_sentinels(target, y, schema.target if schema else None, how, warnings)
    ends = np.cumsum([len(sheet.lines) for sheet in target.sheets])[:-1]
    pieces = zip(files, np.split(x, ends), np.split(y[:, None], ends), strict=True)
    parts = {name: Samples(x, y, 1) for name, x, y in pieces}
    if site:
        parts |= _by_site(parts.pop(TRAIN), site, markers, warnings)
    ignored = sheets[0].ignored | {folded(title): title for title in left_out}
    texts = [column for column in columns if not column.readings]
    gained = schema.added_features if schema else []
    return Table(
        parts, layout, target.title, list(ignored.values()), as_is, warnings, texts, gained
    )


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
            raise column.error(unknown, "is not in the schema. Mend it, or grow the schema")
        remark = f"{UNKNOWN}: {unknown.sum():,}"
        warnings.append(str(column.error(unknown, remark)))
    return codes


def _by_site(
    rows: Samples, site: Column, markers: set[str], warnings: list[str]
) -> dict[str, Samples]:
    """Divide a table that pools several sites into the parts that a file for each would give."""
    if (gaps := site.gaps(markers)).any():
        raise site.error(gaps, "names no node. Fill it, or remove the row")
    codes, names = numbered(site.cells)
    if len(names) > len(rows) // 2:
        raise ConfigError(
            f"partition: column {site.title!r:.40} of {site.sheets[0].path} has {len(names):,} "
            f"values in {len(rows):,} rows, too many to give each a node. Choose another column."
        )
    counts = np.bincount(codes)
    if len(lone := np.flatnonzero(counts == 1)):
        usual = [name for name, count in zip(names, counts, strict=True) if count > 1]
        for code in lone[:100]:
            if meant := _misspelt(names[code], usual):
                raise site.error(codes == code, f"looks like a slip for {meant!r:.40}. Mend it")
        problem = f"gets a node with one row. Such nodes: {len(lone):,}"
        warnings.append(str(site.error(codes == lone[0], problem)))
    places = dict(zip(names, np.split(codes.argsort(kind="stable"), counts.cumsum()), strict=False))
    return {
        SITE + name: Samples(rows.inputs[places[name]], rows.labels[places[name]], 1)
        for name in sorted(names, key=in_natural_order)
    }


def _misspelt(name: str, usual: list[str]) -> str:
    """`site7` is no slip for `site1`, and nor is `Ward B` for `Ward A`."""

    def marks(text: str) -> list[str]:
        return re.findall(r"\d+|(?<![^\W_])[^\W\d_]$", text.casefold())

    alike = (other for other in usual if marks(other) == marks(name))
    return next(iter(difflib.get_close_matches(name, alike, 1, 0.8)), "")
