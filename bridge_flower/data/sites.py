"""A table that pools several sites, divided by the column that names them."""

import difflib
import re

import numpy as np

from bridge_flower.common import ConfigError
from bridge_flower.data.assembly import SITE, in_natural_order, numbered
from bridge_flower.data.samples import Samples
from bridge_flower.data.tables.columns import Column


def by_site(
    rows: Samples, site: Column, markers: set[str], warnings: list[str]
) -> dict[str, Samples]:
    """Divide a file's rows into the parts that a file for each of its sites would give."""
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
