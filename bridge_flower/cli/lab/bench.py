"""`bridge-flower bench`."""

import json
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.filesize import decimal

from bridge_flower.cli.terminal import print_table
from bridge_flower.lab.table import Table

if TYPE_CHECKING:
    from bridge_flower.lab.bench.timing import Cost


class Suite(StrEnum):
    RULES = "rules"
    SIZES = "sizes"
    REPLIES = "replies"
    HOST = "host"
    GRADIENTS = "gradients"
    HOSTS = "hosts"
    SCALE = "scale"
    OVERLAYS = "overlays"
    APP = "app"
    GPU = "gpu"
    GPU_ROUND = "gpu-round"


def bench(
    suites: Annotated[
        list[Suite] | None, typer.Argument(metavar="[SUITE ...]", help="Default: rules replies.")
    ] = None,
    neighbours: Annotated[int, typer.Option(min=3, max=2000, help="Vectors to screen.")] = 25,
    parameters: Annotated[
        int, typer.Option(min=1, help="The length of each, in rules and gpu.")
    ] = 1_000_000,
    b: Annotated[int, typer.Option("--b", min=0, help="Faults to screen for.")] = 2,
    repeats: Annotated[int, typer.Option(min=1, help="Timings to take the median of.")] = 3,
    threads: Annotated[int, typer.Option(min=1, max=1024, help="For each rival or host.")] = 1,
    data_dir: Annotated[
        Path | None, typer.Option(help="Holds MNIST, for the suites that train on it.")
    ] = None,
    app: Annotated[Path | None, typer.Option(help="The Flower app, for app.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time screening and runs, each beside its rivals on the same number of threads.

    rules: one node's screening, beside Flower, plain NumPy and, if it is installed, ByzFL.

    sizes: the same for small and large models, and up to 1,000 vectors. It takes some minutes.

    replies: ScreenedFedAvg on ResNet-18 replies, beside FedTrimmedAvg and FedMedian.

    host: the parts of a round, a round beside a loop of torch and Flower, and robust's round.

    gradients: a round of a small torch module, batched and node by node, and the CNN's gradients.

    hosts: a run under Flower beside one in process, and two hosts beside one. Ten minutes.

    scale: 1,000 to 100,000 nodes, and 10,000 on two hosts beside one. Ten minutes, and 8 GB.

    overlays: a direct round beside a relayed one, on real SuperNodes. Some minutes.

    app: a Flower app in process, beside its own functions and `flwr run`. Some minutes.

    gpu: the rules on CUDA tensors, beside torch's sort and median, and a trip to the CPU.

    gpu-round: a round of the CNN on a GPU, beside one on the CPU. About a minute.
    """
    from bridge_flower.lab.bench import gpu, gradients, host, overlays, replies, rules, runs, timing
    from bridge_flower.lab.bench.app import NODES, bench_app
    from bridge_flower.runtime.config.keys import DEMO

    size = f"{neighbours} neighbours of {parameters:,} float32 parameters, b={b}"
    mnist = DEMO | {"dataset": "mnist", "data-dir": str(data_dir or "")}
    benches = {
        Suite.RULES: (f"Screening {size}", rules.bench_rules(neighbours, parameters, b, repeats)),
        Suite.SIZES: ("Screening at other sizes", rules.bench_sizes(repeats)),
        Suite.REPLIES: (
            f"Aggregating {neighbours} ResNet-18 replies, decoding included, b={b}",
            replies.bench_replies(neighbours, b, repeats),
        ),
        Suite.HOST: ("A round of 50 nodes on MNIST", host.bench_host(mnist, repeats)),
        Suite.GRADIENTS: ("50 nodes on MNIST", gradients.bench_gradients(mnist, repeats)),
        Suite.HOSTS: ("Runs of 50 nodes on MNIST", runs.bench_hosts(mnist, repeats)),
        Suite.SCALE: ("Nodes of degree 20 on MNIST", runs.bench_scale(mnist, repeats)),
        Suite.OVERLAYS: (
            f"{overlays.NODES} real SuperNodes on this machine, with the digits task",
            overlays.bench_overlays(),
        ),
        Suite.APP: (f"An app on {NODES} nodes", bench_app(app, repeats)),
        Suite.GPU: (
            f"Screening {size} on a GPU",
            gpu.bench_rules(neighbours, parameters, b, repeats),
        ),
        Suite.GPU_ROUND: ("A round of 50 CNN nodes on MNIST", gpu.bench_round(mnist)),
    }
    suites, results, status = suites or [Suite.RULES, Suite.REPLIES], {}, Console(stderr=True)
    if {Suite.RULES, Suite.SIZES} & {*suites} and not rules.has_byzfl():
        status.print("ByzFL is left out. To include it: pip install byzfl")
    for suite in suites:
        title, contests = benches[suite]
        with status.status(title), timing.on_threads(threads):
            results[suite] = dict(contests)
        if not as_json:
            _show(title, results[suite])
    if as_json:
        print(json.dumps({"format": 1, **results}, indent=2, default=asdict))


def _show(title: str, contests: dict[str, dict[str, "Cost"]]) -> None:
    """Print each contest's rivals, with each one's time as a multiple of the first one's."""
    rows = []
    for label, costs in contests.items():
        rows.append([label])
        first = next(iter(costs.values())).seconds
        for name, cost in costs.items():
            over, size = "> " * cost.stopped, cost.total_bytes or cost.extra_bytes
            times = f"{over}{1e3 * cost.seconds:,.2f}", f"{over}{cost.seconds / first:,.2f}×"
            rows.append([f"  {name}", *times, decimal(size) if size else ""])
    print(title)
    print_table(Table(title, ["", "ms", "ratio", "memory"], rows, words=1))
