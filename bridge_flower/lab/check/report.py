"""What a check of a graph found, as data and in words."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT = 1
_SHOWN = 12


@dataclass(frozen=True)
class GraphReport:
    """What `check` found. Nodes go by their names in the user's graph.

    A field is None if it does not apply, or if the time limit left it unanswered.

    Attributes:
        verdict: Whether the connectivity condition holds, fails, or could not be decided.
        reason: Why, in words.
        algorithm: The algorithm that the graph was checked for.
        b: The number of Byzantine nodes that it was checked for.
        min_neighbours: How many neighbours the algorithm needs at each node.
        nodes: How many nodes the graph has.
        edges: How many edges it has.
        directed: Whether it is directed.
        short_of_neighbours: The nodes with fewer than `min_neighbours`, and how many each has.
        witness: Where the condition fails: the `faulty` nodes, and the sides `left` and `right`.
        largest_b: The largest b for which the condition is proved to hold.
        fails_from_b: The least b for which it is proved to fail.
        add_edges: Edges with which it is proved to hold, and each node has enough neighbours.
        picture: The path of the drawing.
        warnings: Anything else that the user should know.
    """

    verdict: Literal["holds", "fails", "unknown"]
    reason: str
    algorithm: str
    b: int
    min_neighbours: int
    nodes: int | None = None
    edges: int | None = None
    directed: bool | None = None
    short_of_neighbours: list[tuple[Hashable, int]] | None = None
    witness: dict[str, list[Hashable]] | None = None
    largest_b: int | None = None
    fails_from_b: int | None = None
    add_edges: list[tuple[Hashable, Hashable]] | None = None
    picture: str | None = None
    warnings: list[str] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        """Return the fields by name, with the version of their `format`."""
        return {"format": FORMAT} | vars(self)

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        b = self.b
        if self.nodes:
            edges = f"{self.edges:,} {'directed ' * bool(self.directed)}edges"
            yield f"{self.algorithm} with b={b}, on {self.nodes:,} nodes and {edges}"
        if short := self.short_of_neighbours:
            counts = _some([f"node {name} has {count}" for name, count in short])
            yield f"Neighbours: a run is refused. Each node needs {self.min_neighbours}; {counts}."
        elif short is not None:
            yield f"Neighbours: each node has the {self.min_neighbours} that it needs."
        yield f"Condition: {self.verdict}: {self.reason}."
        if self.witness:
            for label, key in (("Faulty", "faulty"), ("One side", "left"), ("Other side", "right")):
                yield f"  {label}: {_some(self.witness[key], 60) or 'none'}"
            yield f"  Faulty nodes apart, no node of a side hears more than {b} from outside it."
        if self.fails_from_b == 0:
            yield "Largest b: none, not even 0."
        elif self.largest_b is not None and self.fails_from_b == self.largest_b + 1:
            yield f"Largest b: {self.largest_b}."
        elif self.largest_b is not None:
            fails = f"; {self.fails_from_b} fails" * bool(self.fails_from_b)
            yield f"Largest b: {self.largest_b} is certified{fails}. More time may narrow this."
        if self.add_edges:
            mark = "->" if self.directed else "--"
            added = _some([f"{sender} {mark} {node}" for sender, node in self.add_edges], 30)
            yield f"Edges to add ({len(self.add_edges):,}, proved to mend it): {added}"
        elif self.nodes and self.nodes < (least := max(3 * b, self.min_neighbours) + 1):
            yield f"No edges can mend it: {self.algorithm} with b={b} needs {least} nodes or more."
        elif self.verdict == "fails":
            yield "Edges to add: none were found in time. Raise the time limit."
        if self.picture:
            yield f"Picture: {self.picture}"
        yield from (f"Warning: {warning}" for warning in self.warnings)


def _some(items: Sequence[object], most: int = _SHOWN) -> str:
    more = f" and {len(items) - most:,} more (see --json)" * (len(items) > most)
    return ", ".join(map(str, items[:most])) + more
