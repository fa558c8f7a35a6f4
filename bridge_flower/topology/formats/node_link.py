"""Node-link JSON, as networkx and D3 have it. networkx would make up the nodes that it lacks."""

from typing import Any

import networkx as nx

from bridge_flower.common import parse_json
from bridge_flower.topology.formats.reading import Reading, labelled

_LAYOUT = 'Write {"nodes": [{"id": "a"}, ...], "edges": [{"source": "a", "target": "b"}, ...]}.'


def read_node_link(text: str, directed: bool, reading: Reading) -> nx.Graph:
    """`directed` counts if the file does not say."""
    try:
        data = parse_json(text)
    except ValueError as error:
        raise reading.error(0, f"it is not valid JSON ({error}).") from None
    lists = [key for key in ("edges", "links") if key in data] if isinstance(data, dict) else []
    if len(lists) != 1 or not all(_is_objects(data.get(key)) for key in ("nodes", *lists)):
        raise reading.error(0, f"it is not a node-link graph. {_LAYOUT}")
    if not isinstance(directed := data.get("directed", directed), bool):
        raise reading.error(0, '"directed" must be true or false, without quotes.')
    reading.check_size(len(data["nodes"]), len(data[lists[0]]), directed)

    # In D3's older files no node has an id, and an edge gives their places in the list.
    has_ids = any("id" in node for node in data["nodes"])
    graph = nx.MultiDiGraph() if directed else nx.MultiGraph()
    for at, node in enumerate(data["nodes"]):
        graph.add_nodes_from([(_id(node.get("id") if has_ids else at, reading), node)])
    if len(graph) < len(data["nodes"]):
        raise reading.error(0, "two nodes have the same id. Give each its own.")
    for edge in data[lists[0]]:
        ends = [_id(edge.get(end), reading) for end in ("source", "target")]
        if unknown := [id for id in ends if id not in graph]:
            raise reading.error(
                0, f"an edge names {unknown[0]!r:.40}, which is no node's id. Add it."
            )
        graph.add_edge(*ends, weight=edge.get("weight"))
    return labelled(graph, ["label", "name"], reading)


def _is_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _id(value: Any, reading: Reading) -> str:
    if value is None or value == "" or isinstance(value, dict):
        raise reading.error(0, f"a node lacks its id, or an edge one of its ends. {_LAYOUT}")
    return str(tuple(value) if isinstance(value, list) else value)
