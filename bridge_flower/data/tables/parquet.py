"""The cells of a Parquet file as text, so that they are read as those of a CSV file are."""

import glob
import re
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import ConfigError
from bridge_flower.common.text import check_size

MAX_CELLS, MAX_CHARACTERS = 50_000_000, 2**30

_LONGEST, _ROWS_AT_ONCE = 200, 2000
_OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": ""}
_FRACTIONS = ("FLOAT", "DOUBLE", "DECIMAL")
_FROM = "from read_parquet(?, hive_partitioning = false)"


class Cells(NamedTuple):
    titles: list[str]
    cells: NDArray[Any]
    typed: list[str]
    """The titles of the columns that hold real numbers, whose point is a decimal point."""


def read_parquet(path: Path, limit: int) -> Cells:
    """Read a file of up to `limit` bytes, without the row numbers that pandas saves."""
    check_size(path, limit)
    try:
        with duckdb.connect(config=_OFFLINE) as database:
            file = [glob.escape(str(path.absolute()))]
            kinds = dict(row[:2] for row in database.execute(f"describe {_FROM}", file).fetchall())
            titles = [title for title in kinds if not re.fullmatch(r"__index_level_\d+__", title)]
            typed = [title for title in titles if kinds[title].startswith(_FRACTIONS)]
            return Cells(titles, _texts(path, database, file, titles), typed)
    except duckdb.Error as error:
        raise ConfigError(
            f"Cannot read {path} as Parquet ({str(error).splitlines()[0]:.200}). Save it again."
        ) from None


def _texts(path: Path, database: Any, file: list[str], titles: list[str]) -> NDArray[Any]:
    too_large = ConfigError(
        f"{path} has over {MAX_CELLS:,} cells or {MAX_CHARACTERS:,} characters. Use fewer rows."
    )
    [(count,)] = database.execute(f"select count(*) {_FROM}", file).fetchall()
    if count * len(titles) > MAX_CELLS:
        raise too_large
    quoted = ('"' + title.replace('"', '""') + '"' for title in titles)
    texts = ", ".join(f"left(ifnull({name}::text, ''), {_LONGEST})" for name in quoted)
    rows = database.execute(f"select {texts} {_FROM}", file)
    blocks, size = [np.empty((0, len(titles)), np.dtypes.StringDType())], 0
    while block := rows.fetchmany(_ROWS_AT_ONCE):
        blocks.append(np.strings.strip(np.array(block, blocks[0].dtype)))
        if (size := size + int(np.strings.str_len(blocks[-1]).sum())) > MAX_CHARACTERS:
            raise too_large
    return np.concatenate(blocks)
