"""`bridge-flower bench`."""

import json
from dataclasses import asdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from bridge_flower.cli.exits import plain_errors

if TYPE_CHECKING:
    from bridge_flower.lab.timing import Cost


class Suite(StrEnum):
    RULES = "rules"
    REPLIES = "replies"
    OVERLAYS = "overlays"


def bench(
    suites: Annotated[
        list[Suite] | None,
        typer.Argument(metavar="[rules] [replies] [overlays]", help="Default: the first two."),
    ] = None,
    neighbours: Annotated[int, typer.Option(min=3, max=2000, help="Vectors to screen.")] = 25,
    parameters: Annotated[
        int, typer.Option(min=1, help="The length of each, in rules.")
    ] = 1_000_000,
    b: Annotated[int, typer.Option("--b", min=0, help="Faults to screen for.")] = 2,
    repeats: Annotated[int, typer.Option(min=1, help="Timings to take the median of.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time screening beside Flower's own, on one thread.

    rules: one node's screening, beside Flower's aggregators and plain NumPy.

    replies: ScreenedFedAvg on ResNet-18 replies, beside FedTrimmedAvg and FedMedian.

    overlays: a direct round beside a relayed one, on real SuperNodes. It takes some minutes.
    """
    from bridge_flower.lab.bench_overlays import NODES, bench_overlays
    from bridge_flower.lab.bench_replies import bench_replies
    from bridge_flower.lab.bench_rules import bench_rules

    benches = {
        Suite.RULES: (
            f"Screening {neighbours} neighbours of {parameters:,} float32 parameters, b={b}",
            bench_rules(neighbours, parameters, b, repeats),
        ),
        Suite.REPLIES: (
            f"Aggregating {neighbours} ResNet-18 replies, decoding included, b={b}",
            bench_replies(neighbours, b, repeats),
        ),
        Suite.OVERLAYS: (
            f"{NODES} real SuperNodes on this machine, with the digits task",
            bench_overlays(),
        ),
    }
    results = {}
    for suite in suites or (Suite.RULES, Suite.REPLIES):
        title, contests = benches[suite]
        with plain_errors(), Console(stderr=True).status(title):
            results[suite] = dict(contests)
        if not as_json:
            _show(title, results[suite])
    if as_json:
        print(json.dumps({"format": 1, **results}, indent=2, default=asdict))


def _show(title: str, contests: dict[str, dict[str, "Cost"]]) -> None:
    """Print a row for each contest. The first column is ours, and the others are set against it."""
    rivals = next(iter(contests.values()))
    table = Table("", *(Column(name, justify="right") for name in rivals), box=None, pad_edge=False)
    for label, costs in contests.items():
        ours, *others = (cost.seconds for cost in costs.values())
        compared = [f"{1e3 * other:,.1f} ms ({other / ours:.1f}×)" for other in others]
        table.add_row(label, f"{1e3 * ours:,.1f} ms", *compared)
        if sizes := [decimal(cost.extra_bytes) for cost in costs.values() if cost.extra_bytes]:
            table.add_row("  extra memory", *sizes)
    print(title)
    Console().print(table)
