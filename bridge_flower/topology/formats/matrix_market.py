"""An adjacency matrix in the Matrix Market format, read by SciPy."""

import io
import re

import networkx as nx

from bridge_flower.common import require
from bridge_flower.topology.formats.matrix import check_side, entries_graph
from bridge_flower.topology.formats.reading import ZERO, Reading

_NUMBER = r"[+-]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][+-]?\d++)?+"
_NOT_NUMBERS = re.compile(rf"(?ma)^(?![ \t]*+(?:%|(?:{_NUMBER}(?:[ \t]++|$)){{0,3}}$)).+")


def read_matrix_market(text: str, directed: bool, reading: Reading) -> nx.Graph:
    """The nodes count from 1, as the file's rows do."""
    require("scipy", f"Reading {reading.path}")
    from scipy.io import mminfo, mmread
    from scipy.sparse import coo_array

    # SciPy takes as much of a number as it can, so 0,5 would be 0, and so would 0.5 as an integer.
    text = re.sub(r"\r\n?", "\n", text).lstrip() + "\n"
    if odd := _NOT_NUMBERS.search(text):
        line = text.count("\n", 0, odd.start()) + 1
        raise reading.error(line, f"{odd[0]!r:.40} is not up to three numbers, as in 1 2 0.5.")
    data = re.sub(r"(?i)\A(.*?)\binteger\b", r"\1real", text).encode()
    try:
        rows, columns, count, layout, *_ = mminfo(io.BytesIO(data))
    except (ValueError, OverflowError) as error:
        raise reading.error(0, f"it is no Matrix Market file ({error})") from None
    if rows != columns or not rows:
        raise reading.error(0, f"it has {rows} rows and {columns} columns. Save a square matrix.")
    if layout == "array":
        check_side(rows, reading)
    reading.check_size(rows, 0 if layout == "array" else count, True)
    try:
        matrix = coo_array(mmread(io.BytesIO(data)))
    except (ValueError, OverflowError) as error:
        raise reading.error(0, f"it is no Matrix Market file ({error})") from None
    if not (present := matrix.data != 0).all():
        reading.remark(0, ZERO)
    entries = matrix.row[present], matrix.col[present], matrix.data[present]
    return entries_graph(*entries, range(1, rows + 1), [0] * rows, directed, reading)
