"""A table with an edge on each line."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import networkx as nx

from bridge_flower.common.text import Line, number_in
from bridge_flower.topology.formats.reading import MAX_TITLE_LINES, ZERO, Reading, weight_in

_SOURCE = {"source", "src", "from", "sender", "origin", "start", "tail", "parent"}
_TARGET = {"target", "dst", "dest", "destination", "to", "receiver", "end", "head", "child"}
_EITHER = {"node", "vertex", "id", "name", "peer", "neighbour", "neighbor", "endpoint", "site"}
_WEIGHT = {"weight", "weights", "w", "value", "connected"}
_WHOLE_FLOAT = r"-?\d{1,15}[.,]0+|-?\d\.\d+e\+0\d"
_ADD_HEADER = "Put a header such as source,target above the edges."


class Columns(NamedTuple):
    source: int = 0
    target: int = 1
    weight: int | None = None
    header: list[str] | None = None


def header_in(lines: Sequence[Line]) -> tuple[int, Columns] | None:
    """Return the line that names a source and a target column, and is not itself an edge."""
    for at, (_, cells) in enumerate(lines[:MAX_TITLE_LINES]):
        words = [_words(cell) for cell in cells]
        sources = [c for c, its in enumerate(words) if its & _SOURCE and not its & _TARGET]
        targets = [c for c, its in enumerate(words) if its & _TARGET and not its & _SOURCE]
        if not (sources and targets):
            continue
        # Of start_time and source, or of source_port and source, the plainer one is the node.
        ends = [min(found, key=lambda c: len(words[c])) for found in (sources, targets)]
        below = [line.cells for line in lines[at + 1 : at + 1 + MAX_TITLE_LINES]]
        fits = 2 * sum(len(row) > max(ends) for row in below) >= len(below)
        if fits and not _named_elsewhere([cells[end] for end in ends], lines, cells):
            return at, Columns(ends[0], ends[1], _weight_column(cells), cells)
    return None


def read_edge_list(lines: Sequence[Line], directed: bool, reading: Reading) -> nx.Graph:
    start, columns = header_in(lines) or _first_edge(lines, reading)
    for line in lines[:start]:
        reading.remark(line.number, "taken for a title, and left out.")
    edges = [
        (line.number, *_edge(line, columns, reading))
        for line in lines[start:]
        if line.cells != columns.header
    ]
    if whole := _whole_numbers({name for _, u, v, _ in edges for name in (u, v)}):
        edges = [(number, whole[u], whole[v], present) for number, u, v, present in edges]
    for number, source, target, _ in edges:
        reading.lines.setdefault(source, number)
        reading.lines.setdefault(target, number)
    reading.check_size(len(reading.lines), len(edges), directed)
    if not directed and "Directed" in lines[-1].cells[2:]:  # as Gephi marks them
        reading.remark(lines[-1].number, "edges go both ways, unless you set directed=true.")
    mend = "" if directed else " If edges go one way only, set directed=true."
    kept = ((number, source, target) for number, source, target, present in edges if present)
    return reading.graph(reading.names(reading.lines), kept, directed, mend)


def _edge(line: Line, columns: Columns, reading: Reading) -> tuple[str, str, bool]:
    number, cells = line
    source, target, weight, header = columns
    if len(cells) <= max(source, target) or not (cells[source] and cells[target]):
        raise reading.error(
            number, f"{_shown(line)} lacks a node: a cell is empty. Fill it, or remove the line."
        )
    if len(cells) > (max(len(header), weight or 0) if header else 3):
        mend = "" if header else "Name the columns in a header, such as source,target,note. "
        raise reading.error(
            number,
            f"{_shown(line)} has {len(cells)} cells, too many for an edge. {mend}"
            "Quote a name that holds a space or a comma.",
        )
    if weight is None or len(cells) <= weight or not cells[weight]:
        if header and weight is not None:
            reading.remark(number, "an edge with an empty weight is kept.")
        return cells[source], cells[target], True
    value = weight_in(cells[weight])
    if value is None and header is None:
        raise reading.error(
            number,
            f"{cells[weight]!r:.40} is no weight. Quote a name that holds a space or a comma, or "
            "name the columns in a header, such as source,target,note.",
        )
    if value == 0:
        reading.remark(number, ZERO)
    elif value != 1:
        reading.remark(number, f"column {weight + 1} is taken for weights, which are not used.")
    return cells[source], cells[target], value != 0


def _whole_numbers(names: set[str]) -> dict[str, str]:
    """If all names are integers, and some as pandas or NumPy write floats, spell them plainly."""
    floats = {name for name in names if re.fullmatch(_WHOLE_FLOAT, name)}
    if not floats or not all(map(_is_integer, names - floats)):
        return {}
    if any(number_in(name) % 1 for name in floats):
        return {}
    return {name: f"{number_in(name):.0f}" if name in floats else name for name in names}


def _first_edge(lines: Sequence[Line], reading: Reading) -> tuple[int, Columns]:
    """Pass over titles, and a header in other words. Neither names a node of the other lines."""
    last = lines[-1].cells
    for at, line in enumerate(lines[: min(MAX_TITLE_LINES, len(lines) - 1)]):
        cells = line.cells
        if _is_edge(cells, lines):
            break
        if len(cells) < 2 or not _is_edge(lines[at + 1].cells, lines):
            continue
        weighted = len(last) > 2 and weight_in(last[2]) is not None
        if len(cells) == len(last) and (len(cells) == 2 or weight_in(cells[2]) is not None):
            if not (_is_pair(cells) or all(map(_is_integer, last[:2]))):
                raise reading.error(
                    line.number,
                    f"{_shown(line)} may be a header, or an edge cut off from the rest. "
                    f"{_ADD_HEADER}",
                )
        elif len(cells) < len(last) or (len(cells) > len(last) and not _is_pair(cells)):
            continue
        reading.remark(line.number, "taken for a header, with the edges in the first two columns.")
        return at, Columns(0, 1, _weight_column(cells) if weighted else None, cells)
    else:
        at = len(lines) - 1 if len(lines) <= MAX_TITLE_LINES else 0
    return at, Columns(weight=2)


def _is_edge(cells: list[str], lines: Sequence[Line]) -> bool:
    """Say whether a line names a node of another line, or names its two as the last line does."""
    if _named_elsewhere(cells[:2], lines, cells, slice(2)):
        return True
    last = lines[-1].cells
    if cells[:2] in (["u", "v"], ["i", "j"]):
        return False
    return len(cells) == len(last) and list(map(_form, cells[:2])) == list(map(_form, last[:2]))


def _named_elsewhere(
    names: list[str], lines: Sequence[Line], own: list[str], columns: slice = slice(None)
) -> bool:
    wanted = set(names) - {""}
    return any(not wanted.isdisjoint(cells[columns]) and cells != own for _, cells in lines)


def _is_pair(cells: list[str]) -> bool:
    """Say whether two cells are named as columns are: node and neighbour, or host_a and host_b."""
    first, second = (cell.lower() for cell in cells[:2])
    endings = first[-1:] + second[-1:]
    numbered = first[:-1] == second[:-1] and endings in ("12", "01", "ab", "uv", "ij", "xy")
    return numbered or all(_words(cell) & _EITHER for cell in cells[:2])


def _weight_column(header: list[str]) -> int | None:
    return next((c for c, cell in enumerate(header) if c > 1 and _words(cell) & _WEIGHT), None)


def _words(cell: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", cell)}


def _form(name: str) -> str:
    return "a" if len(name) == 1 and name.isalpha() else re.sub(r"\d+", "0", name)


def _is_integer(cell: str) -> bool:
    return cell.removeprefix("-").isdigit()


def _shown(line: Line) -> str:
    return f"{','.join(line.cells)!r:.60}"
