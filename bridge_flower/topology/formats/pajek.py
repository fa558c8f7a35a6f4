"""Pajek's `.net`. networkx misreads its lists, and edges beside arcs."""

import re
import shlex
from collections.abc import Iterator

import networkx as nx

from bridge_flower.common.text import Line
from bridge_flower.topology.formats.reading import WEIGHTED, ZERO, Reading, simple, weight_in

_LINKS = ("*edges", "*arcs", "*edgeslist", "*arcslist", "*matrix")


def read_pajek(text: str, directed: bool, reading: Reading) -> nx.Graph:
    """It is directed if it has arcs. `directed` counts for a symmetric matrix."""
    sections = _sections(text)
    (number, heading), lines = sections[0]
    if heading[0] != "*vertices" or not re.fullmatch("[0-9]{1,18}", count := "".join(heading[1:2])):
        raise reading.error(number, "a Pajek file starts with a line such as *Vertices 12.")
    reading.check_size(int(count), 0, False)
    graph = nx.empty_graph(map(str, range(1, int(count) + 1)), nx.MultiDiGraph)
    _label(graph, lines, reading)
    edges, arcs = [], []
    for (number, heading), lines in sections[1:]:
        if (kind := heading[0]) not in _LINKS:
            raise reading.error(number, f"{kind!r:.40} is no section of edges. Remove it.")
        found = list(_links(kind, number, lines, graph, reading))
        both_ways = kind == "*matrix" and set(found) == {(v, u) for u, v in found} and not directed
        if kind.startswith("*edges"):
            edges += found
        elif both_ways:
            edges += [(u, v) for u, v in found if u <= v]
        else:
            arcs += found
    reading.check_size(len(graph), len(edges) + len(arcs), bool(arcs))
    graph = graph if arcs else graph.to_undirected()
    graph.add_edges_from(edges + arcs + [(v, u) for u, v in edges if arcs and u != v])
    return simple(graph, ["label"], reading)


def _sections(text: str) -> list[tuple[Line, list[Line]]]:
    """Return each heading with its lines. A vertex's line is split only after its id."""
    sections: list[tuple[Line, list[Line]]] = []
    for number, line in enumerate(map(str.strip, re.split("\r\n?|\n", text)), 1):
        if not line or line.startswith("%") or line.lower().startswith("*network"):
            continue
        if line.startswith("*") or not sections:
            sections.append((Line(number, line.lower().split()), []))
        else:
            sections[-1][1].append(Line(number, line.split(None, 1 if len(sections) == 1 else -1)))
    return sections or [(Line(0, [""]), [])]


def _label(graph: nx.Graph, lines: list[Line], reading: Reading) -> None:
    seen = set()
    for number, (id, *rest) in lines:
        if id not in graph or id in seen:
            raise reading.error(
                number, f"{id!r:.40} is repeated, or is not from 1 to {len(graph)}."
            )
        seen.add(id)
        try:
            for text in rest:  # networkx writes O'Brien with no quotes
                words = shlex.split(text) if text[0] == '"' else text.split()
                graph.nodes[id]["label"] = words[0]
        except ValueError:
            raise reading.error(number, "a quote is never closed.") from None


def _links(
    kind: str, heading: int, lines: list[Line], graph: nx.Graph, reading: Reading
) -> Iterator[tuple[str, str]]:
    if kind == "*matrix" and {len(lines), *(len(cells) for _, cells in lines)} != {len(graph)}:
        raise reading.error(heading, f"the matrix must have {len(graph)} rows and columns.")
    for row, (number, cells) in enumerate(lines, 1):
        if kind == "*matrix":
            links = [(str(row), str(column), cell) for column, cell in enumerate(cells, 1)]
        elif kind.endswith("list"):
            links = [(cells[0], cell, "1") for cell in cells[1:]]
        else:  # after the ends may come a weight, and then a word such as c for the colour
            weight = next((cell for cell in cells[2:3] if not cell.isalpha()), "1")
            links = [(cells[0], "".join(cells[1:2]), weight)]
        for source, target, cell in links:
            if source not in graph or target not in graph or (value := weight_in(cell)) is None:
                raise reading.error(
                    number,
                    f"an edge needs two nodes from 1 to {len(graph)}, and a number as weight.",
                )
            if value not in (0, 1):
                reading.remark(number, WEIGHTED)
            if value:
                yield source, target
            elif kind != "*matrix":
                reading.remark(number, ZERO)
