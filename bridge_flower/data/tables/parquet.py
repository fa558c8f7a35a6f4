"""The cells of a Parquet file as text, so that they are read as those of a CSV file are."""

import glob
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import ConfigError
from bridge_flower.common.text import check_size, parsing

MAX_CELLS, MAX_CHARACTERS = 50_000_000, 2**30

_LONGEST, _ROWS_AT_ONCE = 200, 2000
_OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": ""}
_FRACTIONS = ("FLOAT", "DOUBLE", "DECIMAL")
_TABLE = r"""(
    select * not similar to '__index_level_\d+__' from read_parquet(?, hive_partitioning = false)
)"""
"""It lacks the row numbers that pandas saves."""


def read_parquet(
    path: Path, limit: int, last: int = 0
) -> tuple[list[str], NDArray[Any], list[bool], int]:
    """Return a file's titles, its cells, whether each column holds real numbers, and its length.

    With `last`, the cells are those of so many rows, and the file may have any size.
    """
    if not last:
        check_size(path, limit)
    too_large = ConfigError(
        f"{path} has over {MAX_CELLS:,} cells or {MAX_CHARACTERS:,} characters. Use fewer rows."
    )
    with parsing(path, "Parquet"), duckdb.connect(config=_OFFLINE) as database:
        file = [glob.escape(str(path.absolute()))]
        kinds = dict(row[:2] for row in database.execute(f"describe {_TABLE}", file).fetchall())
        [(count,)] = database.execute(f"select count(*) from {_TABLE}", file).fetchall()
        skipped = max(0, count - (last or count))
        if (count - skipped) * len(kinds) > MAX_CELLS:
            raise too_large
        texts = f"left(ifnull(columns(*)::text, ''), {_LONGEST})"
        rows = database.execute(f"select {texts} from {_TABLE} offset {skipped}", file)
        blocks, size = [np.empty((0, len(kinds)), np.dtypes.StringDType())], 0
        while block := rows.fetchmany(_ROWS_AT_ONCE):
            blocks.append(np.strings.strip(np.array(block, blocks[0].dtype)))
            if (size := size + int(np.strings.str_len(blocks[-1]).sum())) > MAX_CHARACTERS:
                raise too_large
    reals = [kind.startswith(_FRACTIONS) for kind in kinds.values()]
    return list(kinds), np.concatenate(blocks), reals, count
