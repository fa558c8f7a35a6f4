"""Whether a run's graph tolerates b faulty nodes."""

import io
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import networkx as nx

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.catalogue import find_method
from bridge_flower.common import ConfigError, os_errors
from bridge_flower.lab.check.deadline import until
from bridge_flower.lab.check.picture import draw_check
from bridge_flower.lab.check.report import GraphReport
from bridge_flower.runtime.config.conflicts import idle_graph_keys
from bridge_flower.runtime.config.keys import Config
from bridge_flower.runtime.config.reading import config_of
from bridge_flower.runtime.config.values import options_in
from bridge_flower.runtime.planning.graph import cautions, named_graph, numbered, own_graph
from bridge_flower.topology.condition.decide import answers_for_other_b, decide, share
from bridge_flower.topology.condition.links import Links
from bridge_flower.topology.condition.mend import mend
from bridge_flower.topology.formats.reading import remarks_on

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
MAX_SECONDS = 1e6
_PICTURE_SECONDS = 2.0
_EXIT_SECONDS = 0.6
_ANOTHER = "Choose another picture."


def check(
    *, time_limit: float = 10.0, picture: str | os.PathLike[str] | None = None, **keys: Any
) -> GraphReport:
    """Say whether a run's graph meets BRIDGE's connectivity condition for `b` Byzantine nodes.

    This is `bridge-flower check` as a function. It loads no data, and trains nothing.

    Args:
        time_limit: How many seconds it may take. What it cannot settle by then is reported as
            unknown.
        picture: The path of a new `.png`, `.svg` or `.pdf` file, for a drawing of the graph.
        **keys: The configuration keys, as for `simulate`. `topology` may also be a networkx graph.

    Returns:
        A report whose `verdict` is `"holds"`, `"fails"` or `"unknown"`. Print it to read the
            findings, or call its `as_dict()` for them as data.

    Raises:
        ConfigError: If a key or the time limit is not valid, or if the picture exists already or
            cannot be written.
    """
    deadline = deadline_for(time_limit)
    graph = keys.pop("topology") if isinstance(keys.get("topology"), nx.Graph) else None
    return check_config(config_of(keys), graph, deadline, Path(picture) if picture else None)


def deadline_for(time_limit: float, spent: float = 0.0) -> float:
    """Return when to stop. However much of the limit start-up has spent, half is left to work."""
    if not (isinstance(time_limit, int | float) and 0 < time_limit <= MAX_SECONDS):
        raise ConfigError(
            f"The time limit is {time_limit!r:.40}. Give seconds, above 0 and up to "
            f"{MAX_SECONDS:,.0f}."
        )
    return time.monotonic() + max(time_limit - spent - _EXIT_SECONDS, time_limit / 2)


def check_config(
    config: Config, graph: nx.Graph | None, deadline: float, picture: Path | None
) -> GraphReport:
    if picture:
        _check_picture_path(picture := picture.expanduser())
    algorithm = find_method(config.algorithm, options_in(config.options)).make(config.b)
    reason = "the time ran out before the graph was ready. Raise the time limit"
    report = GraphReport("unknown", reason, config.algorithm, config.b, algorithm.min_neighbours)
    drawing = None
    for found in until(deadline, _findings(config, graph, algorithm, deadline, picture)):
        drawing = found.pop("drawing", drawing)
        report = replace(report, **found)
    if picture and drawing:
        with os_errors(f"Cannot write {picture}", _ANOTHER), picture.open("xb") as file:
            file.write(drawing)
        return replace(report, picture=str(picture))
    if picture:
        report.warnings.append("No time was left for the picture. Raise the time limit.")
    return report


def _findings(
    config: Config,
    graph: nx.Graph | None,
    algorithm: Algorithm,
    deadline: float,
    picture: Path | None,
) -> Iterator[dict[str, Any]]:
    """Yield the report's fields, the most wanted first, since the time may end at any point."""
    b, needed, seconds = config.b, algorithm.min_neighbours, deadline - time.monotonic()
    graph = own_graph(config, graph)
    warnings = list(idle_graph_keys(config, named=graph is None))
    graph = named_graph(config, needed) if graph is None else graph
    topology = numbered(config, graph)
    names, links = topology.names, Links.of(topology, graph.is_directed())
    yield {
        "reason": "the time ran out. Raise the time limit",
        "nodes": len(links),
        "edges": links.hears.nnz // (1 if links.directed else 2),
        "directed": links.directed,
        "short_of_neighbours": [
            (name, count)
            for name, count in zip(names, topology.degrees, strict=True)
            if count < needed
        ],
        "warnings": warnings + remarks_on(graph) + cautions(algorithm, topology),
    }

    before_picture = max(deadline - _PICTURE_SECONDS * bool(picture), share(0.5, deadline))
    verdict, reason, split = answer = decide(links, b, share(0.85, before_picture))
    witness = split and {key: [names[n] for n in nodes] for key, nodes in split._asdict().items()}
    known = {"holds": {"largest_b": b}, "fails": {"fails_from_b": b}, "unknown": {}}[verdict]
    yield {"verdict": verdict, "reason": reason, "witness": witness} | known

    needs_edges = split or min(topology.degrees) < needed
    edges = mend(links, b, needed, share(0.5, before_picture)) if needs_edges else None
    if edges:
        yield {"add_edges": [(names[u], names[v]) for u, v in edges]}

    if picture:
        figure, file = draw_check(links, names, b, needed, answer, edges or []), io.BytesIO()
        figure.savefig(file, format=picture.suffix[1:].lower())
        yield {"drawing": file.getvalue()}

    # Nearly every graph has some b that is too hard, which must not take all the time there is.
    enough = min(deadline, time.monotonic() + seconds / 3)
    for other, its_verdict in answers_for_other_b(links, b, verdict, enough):
        if its_verdict == "holds":
            known["largest_b"] = other
        elif its_verdict == "fails":
            known["fails_from_b"] = min(other, known.get("fails_from_b", other))
        yield known


def _check_picture_path(picture: Path) -> None:
    if picture.suffix.lower() not in PICTURE_SUFFIXES:
        raise ConfigError(f"The picture {picture} must end in {', '.join(PICTURE_SUFFIXES)}.")
    if os.path.lexists(picture):
        raise ConfigError(f"{picture} exists, and is never overwritten. {_ANOTHER}")
    if not os.access(picture.parent, os.W_OK):
        raise ConfigError(f"Cannot write to the folder {picture.parent}. {_ANOTHER}")
