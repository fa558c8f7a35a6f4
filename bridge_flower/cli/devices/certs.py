"""`bridge-flower certs`."""

from pathlib import Path
from typing import Annotated

import typer

from bridge_flower.common import ConfigError


def certs(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    names: Annotated[list[str] | None, typer.Argument(metavar="[NODE ...]")] = None,
    nodes: Annotated[int, typer.Option(min=0, max=10_000, help="Add nodes 0 to N - 1.")] = 0,
    superlink: Annotated[
        list[str] | None, typer.Option(metavar="HOST", help="Also certify a SuperLink at HOST.")
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long each is valid.")] = 825,
) -> None:
    """Make a federation's authority, and a key and certificate for each node.

    Give each device its own DIR/node-NAME, and keep DIR/authority off the network. Run it again to
    add nodes: nothing is overwritten.
    """
    from bridge_flower.devices.trust.authority import write_federation

    wanted = [*map(str, range(nodes)), *(names or [])]
    if not wanted and not superlink:
        raise ConfigError("Name the nodes, or give their number as --nodes N.")
    made = list(write_federation(folder.expanduser(), wanted, superlink or [], days))
    print("\n".join(f"Made {path}" for path in made) or f"All of these are in {folder} already.")
