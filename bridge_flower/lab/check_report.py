"""What a check of a graph found, as data and in words."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT = 1
_SHOWN = 12


@dataclass(frozen=True)
class GraphReport:
    """Nodes go by the user's names. What the time limit left unanswered is None."""

    verdict: Literal["holds", "fails", "unknown"]
    reason: str
    algorithm: str
    b: int
    min_neighbours: int
    """How many neighbours the algorithm needs at each node."""
    nodes: int | None = None
    edges: int | None = None
    directed: bool | None = None
    short_of_neighbours: list[tuple[Hashable, int]] | None = None
    """The nodes that have fewer, and how many each has."""
    witness: dict[str, list[Hashable]] | None = None
    """Where it fails: the `faulty` nodes, and the sides `left` and `right`."""
    largest_b: int | None = None
    """The largest b that is proved to hold."""
    fails_from_b: int | None = None
    """The least b that is proved to fail."""
    add_edges: list[tuple[Hashable, Hashable]] | None = None
    """Edges with which it is proved to hold, and each node has enough neighbours."""
    picture: str | None = None
    warnings: list[str] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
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
