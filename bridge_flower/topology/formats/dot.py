"""Graphviz's DOT. pydot parses it, but networkx's `from_pydot` would lose the subgraphs."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

import networkx as nx

from bridge_flower.topology.formats.reading import Reading, labelled

MAX_BYTES = 1_000_000
MAX_DEPTH = 5
"""The parser is slow, and takes twice as long for each level of braces."""

_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_NOT_SYNTAX = re.compile(rf"{_QUOTED}?|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_BEFORE_PORT = re.compile(rf"{_QUOTED}|[^:]*", re.DOTALL)
_DEFAULTS = ("node", "edge", "graph")


def read_dot(text: str, reading: Reading) -> nx.Graph:
    from pydot.dot_parser import GraphParser, ParseException  # type: ignore[attr-defined]

    syntax = _NOT_SYNTAX.sub(" ", text)
    steps = (1 if brace == "{" else -1 for brace in re.findall("[{}]", syntax))
    if max(itertools.accumulate(steps), default=0) > MAX_DEPTH:
        raise reading.error(0, f"its braces are nested over {MAX_DEPTH} deep. Flatten it.")
    try:
        parsed, *others = GraphParser.parser.parse_string(text, parse_all=True)
    except ParseException as error:
        problem = f"this is not valid DOT: {error.line.strip()!r:.60}."
        raise reading.error(error.lineno, f"{problem} Quote a name with a space or a -.") from None
    if others:
        raise reading.error(0, "it holds several graphs. Keep one.")
    directed = parsed.get_type() == "digraph"
    if ("--" if directed else "->") in re.sub("<[^<>]*>", " ", syntax):
        raise reading.error(0, "write a -- b in a graph, and a -> b in a digraph.")
    graph = nx.MultiDiGraph(edges=0) if directed else nx.MultiGraph(edges=0)
    _add(parsed.obj_dict, graph, reading)
    return labelled(graph, ["label"], reading)


def _add(part: Mapping[str, Any] | str, graph: nx.Graph, reading: Reading) -> dict[str, None]:
    """Add a node, or all that a graph or a subgraph holds. Return those nodes, in order."""
    if isinstance(part, str):
        graph.add_node(name := _name(part))
        return {name: None}
    nodes: dict[str, None] = {}
    kinds = ("nodes", "edges", "subgraphs")
    statements = [(kind, s) for kind in kinds for alike in part[kind].values() for s in alike]
    for kind, statement in sorted(statements, key=lambda pair: pair[1]["sequence"]):
        attributes = statement["attributes"]
        if "dir" in attributes:
            reading.remark(0, "dir only draws arrowheads, and changes no edge's direction.")
        if kind == "subgraphs":
            nodes |= _add(statement, graph, reading)
        elif kind == "edges":
            sources, targets = (_add(end, graph, reading) for end in statement["points"])
            # `{a b} -- {c d}` makes many edges, and networkx counts them slowly.
            graph.graph["edges"] += len(sources) * len(targets)
            reading.check_size(len(graph), graph.graph["edges"], True)
            graph.add_edges_from(itertools.product(sources, targets))
            nodes |= sources | targets
        elif statement["name"].lower() not in _DEFAULTS:
            nodes |= _add(statement["name"], graph, reading)
            if label := attributes.get("label"):
                name = _name(statement["name"])
                graph.nodes[name]["label"] = _unquoted(label).replace(r"\N", name)
    return nodes


def _name(text: str) -> str:
    return _unquoted(_BEFORE_PORT.findall(text)[0])


def _unquoted(text: str) -> str:
    return text[1:-1].replace('\\"', '"') if text.startswith('"') else text
