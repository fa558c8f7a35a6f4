"""An adjacency matrix: a cell that is not 0 is an edge from its row to its column."""

from collections import Counter
from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import Any

import networkx as nx
import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import Indices
from bridge_flower.common.text import Line
from bridge_flower.topology.formats.reading import (
    LOOP,
    MAX_TITLE_LINES,
    REPEAT,
    WEIGHTED,
    Reading,
    weight_in,
)

MAX_MATRIX_NODES = 10_000
_BLANK = ("", "-", "–", "—")

Layout = tuple[list[str], list[Line]]
"""The nodes' names, and their rows with only the values, both in the same order."""


def read_matrix(lines: Sequence[Line], directed: bool, reading: Reading) -> nx.Graph | None:
    """Return None if the lines are no matrix."""
    if not (layout := _named_layout(lines, reading)) and not _is_matrix(lines, reading):
        return None
    names, rows = layout or _plain_layout(lines, reading)
    check_side(len(rows), reading)
    for name, row in zip(names, rows, strict=True):
        if not name or name in reading.lines:
            raise reading.error(row.number, f"the name {name!r:.40} is empty or repeated. Mend it.")
        reading.lines[name] = row.number
    values = np.array([_values(row, at, len(rows), reading) for at, row in enumerate(rows)])
    nodes = list(reading.names(names).values())
    return matrix_graph(values, nodes, [row.number for row in rows], directed, reading)


def check_side(side: int, reading: Reading) -> None:
    if side > MAX_MATRIX_NODES:
        raise reading.error(
            0, f"a matrix may have {MAX_MATRIX_NODES:,} rows, not {side:,}. Use an edge list."
        )


def matrix_graph(
    values: NDArray[Any],
    nodes: Sequence[Hashable],
    lines: Sequence[int],
    directed: bool,
    reading: Reading,
) -> nx.Graph:
    """Return the graph of a square array. `lines` has the line of each row, or 0."""
    for row, column in np.argwhere(~((values >= 0) & (values < np.inf)))[:1]:
        raise reading.error(
            lines[row],
            f"the cell from {nodes[row]} to {nodes[column]} is {values[row, column]}. "
            "Write 0 for no edge, and 1 for an edge.",
        )
    links = int(np.count_nonzero(values) - np.count_nonzero(values.diagonal()))
    reading.check_size(len(nodes), links, directed=True)  # before any cell is listed
    rows, columns = np.nonzero(values)
    return entries_graph(rows, columns, values[rows, columns], nodes, lines, directed, reading)


def entries_graph(
    rows: Indices,
    columns: Indices,
    weights: NDArray[Any],
    nodes: Sequence[Hashable],
    lines: Sequence[int],
    directed: bool,
    reading: Reading,
) -> nx.Graph:
    """As `matrix_graph`, given the cells that are not 0."""
    side, links = len(nodes), rows != columns
    if len(loops := rows[~links]):
        reading.remark(lines[loops[0]], LOOP, len(loops))
    if len(weighted := rows[links & (weights != 1)]):
        reading.remark(lines[weighted[0]], WEIGHTED)
    cells = np.unique(rows[links].astype(np.int64) * side + columns[links])
    if len(cells) < links.sum():
        reading.remark(0, REPEAT)
    rows, columns = np.divmod(cells, side)
    mirrored = columns * side + rows
    if not directed and len(one_way := np.setdiff1d(cells, mirrored, assume_unique=True)):
        row, column = divmod(one_way[0], side)
        if directed := bool((rows < columns).any() and (rows > columns).any()):
            remark = f"{nodes[column]} hears {nodes[row]} and not the reverse, so it is directed."
        else:
            remark = "one triangle is empty, so edges go both ways. If not, set directed=true."
        reading.remark(lines[row], remark)
    edges = cells if directed else np.unique(np.minimum(cells, mirrored))
    reading.check_size(side, len(edges), directed)
    graph = nx.empty_graph(nodes, nx.DiGraph if directed else nx.Graph)
    named = list(nodes)
    graph.add_edges_from((named[cell // side], named[cell % side]) for cell in map(int, edges))
    return graph


def _named_layout(lines: Sequence[Line], reading: Reading) -> Layout | None:
    """Find a line that names the columns as some column names the rows below it, in any order."""
    for at, (number, titles) in enumerate(lines[:MAX_TITLE_LINES]):
        if not 2 <= (count := len(lines) - at - 1) <= len(titles):
            continue
        rows = lines[at + 1 :]
        if len(titles) == count:  # R leaves the corner out, and an empty one at the end is trimmed
            # Numbers alone could be a few edges, or a matrix without names, that happen to fit.
            if weight_in(titles[0]) is not None and all(len(cells) <= count for _, cells in rows):
                continue
            names_first = {cells[0] for _, cells in rows} == set(titles)
            titles = ["", *titles] if names_first else [*titles, ""]
        if layout := _matched(Line(number, titles), rows, reading):
            return layout
    return None


def _matched(header: Line, rows: Sequence[Line], reading: Reading) -> Layout | None:
    """Put the columns in the order of the rows, without those that name no row."""
    number, titles = header
    table = [cells + [""] * (len(titles) - len(cells)) for _, cells in rows]
    places, times = {title: c for c, title in enumerate(titles)}, Counter(titles)
    for first, corner in enumerate(titles):
        if weight_in(corner) is not None or table[0][first] not in places:
            continue
        names = [row[first] for row in table]
        if len({name for name in names if times[name] - (name == corner) == 1}) < len(names):
            continue
        if len(rows) == 2 and (first or not _is_numbers(table[0][1:] + table[1][1:])):
            continue  # so few lines may well be edges
        kept = [places[name] for name in names]
        for c in sorted(set(range(len(titles))) - {first, *kept}):
            if any(cells := [row[c] for row in table]) and _is_numbers(cells):
                raise reading.error(number, f"no row is named {titles[c]!r:.40}. Name both alike.")
            reading.remark(number, f"column {titles[c]!r:.40} names no row, and is left out.")
        # A row keeps any cells that have no title, so that it is refused as too long.
        values = ([*itemgetter(*kept)(row), *row[len(titles) :]] for row in table)
        return names, list(map(Line, (row.number for row in rows), values))
    return None


def _is_matrix(lines: Sequence[Line], reading: Reading) -> bool:
    """Tell a matrix from an edge list that has no header, and so at most three columns."""
    sample = [cells for _, cells in lines[-2 * MAX_TITLE_LINES :]]
    if 2 * sum(len(cells) > 3 and _is_numbers(cells[1:]) for cells in sample) > len(sample):
        return True
    rows = [[weight_in(cell) for cell in cells] for cells in sample if _is_numbers(cells)]
    if len(rows) not in (2, 3) or any(len(row) != len(rows) or None in row for row in rows):
        return False
    values = np.array(rows)
    if np.isin(values, (0, 1)).all() or (values[:, :2] % 1).any():
        return True
    hollow, symmetric = not values.diagonal().any(), (values == values.T).all()
    if len(rows) == 3 and hollow != symmetric:
        raise reading.error(
            0,
            "these 3 lines may be a matrix, or edges with weights. Put source,target,weight above "
            "edges, or name the rows and columns of a matrix.",
        )
    return bool(hollow and symmetric)


def _plain_layout(lines: Sequence[Line], reading: Reading) -> Layout:
    """Return names and rows, where only the rows are named, or only the columns, or neither."""
    width = Counter(len(cells) for _, cells in lines[-MAX_TITLE_LINES:][::-1]).most_common(1)[0][0]
    start = next(
        (at for at, (_, cells) in enumerate(lines) if len(cells) > 2 and _is_numbers(cells[1:])),
        max(0, len(lines) - width),
    )
    above, rows = [*lines[:start]], [*lines[start:]]
    first = rows[0].cells
    # As pandas numbers the columns, with an empty corner if the rows are named too.
    numbered = [cell for cell in first if cell] in (
        [str(n) for n in range(origin, origin + width - (not first[0]))] for origin in (0, 1)
    )
    if numbered and len(rows) == width + bool(first[0]):
        above.append(rows.pop(0))
    labels = [cells[0] for _, cells in rows]
    header = above[-1].cells if above else []
    if len(rows) == width - 1 and len(set(labels)) == len(rows):
        names, rows = labels, [Line(number, cells[1:]) for number, cells in rows]
        if not set(header).isdisjoint(names) and (odd := set(names) - set(header)):
            row = min(map(names.index, odd))
            raise reading.error(
                rows[row].number, f"no column is named {names[row]!r:.40}. Name both alike."
            )
    elif len(rows) != width or not any(_is_numbers([label]) for label in labels):
        raise reading.error(
            rows[0].number,
            f"{len(rows)} rows of {width} cells are no square matrix. Look for a missing row, or "
            "if these are edges, name their columns in a header such as source,target,weight,time.",
        )
    elif len(header) == width:
        names = header
        reading.remark(above.pop().number, "taken for the names of the nodes.")
    else:
        names = [str(node) for node in range(width)]
    for line in above:
        reading.remark(line.number, "taken for a title, and left out.")
    for at, (number, cells) in enumerate(rows):
        # Without names on both edges, nothing shows which cell a short row lacks.
        if len(cells) < len(rows) - (at == len(rows) - 1):
            raise reading.error(
                number, f"it has {len(cells)} of {len(rows)} cells. Write 0 in each empty one."
            )
    return names, rows


def _values(row: Line, diagonal: int, count: int, reading: Reading) -> NDArray[np.float64]:
    number, cells = row
    if len(cells) > count:
        raise reading.error(number, f"it has {len(cells)} values for {count} nodes. Remove some.")
    cells = cells + [""] * (count - len(cells))
    weights = {cell: 0.0 if cell in _BLANK else weight_in(cell) for cell in set(cells)}
    if None in weights.values():
        cell = next(cell for cell in cells if weights[cell] is None)
        raise reading.error(number, f"{cell!r:.40} is no number. Write 0, or 1 for an edge.")
    if "" in weights and (empty := cells.count("") - (not cells[diagonal])):
        reading.remark(number, "an empty cell means no edge.", empty)
    return np.array(list(map(weights.__getitem__, cells)), np.float64)


def _is_numbers(cells: list[str]) -> bool:
    return all(cell in _BLANK or weight_in(cell) is not None for cell in cells[:100])
