"""All that the live page shows. Its script draws this, and decides nothing."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from bridge_flower.lab.drawing.graph import Drawing, Tone
from bridge_flower.lab.table import Table

_NO_TABLE = Table("", [], [])


class Fact(NamedTuple):
    label: str
    value: str
    tone: Tone = "plain"


class Note(NamedTuple):
    text: str
    tone: Tone


class Curve(NamedTuple):
    label: str
    tone: Tone
    values: list[float | None]
    node: int | None = None
    """None for a curve that sums the nodes up."""


@dataclass(frozen=True)
class Chart:
    title: str
    axis: Literal["time", "round"]
    x: list[float]
    curves: list[Curve]
    low: float
    high: float
    percent: bool


@dataclass(frozen=True)
class View:
    title: str
    facts: list[Fact] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    graph: Drawing = field(default_factory=Drawing)
    charts: list[Chart] = field(default_factory=list)
    table: Table = _NO_TABLE
    row_per_node: bool = False
