"""`bridge-flower peer`."""

from pathlib import Path
from typing import Annotated

import typer

from bridge_flower.cli.exits import FAILED, end_as, stop
from bridge_flower.common import AppError, ListenError


def _text(metavar: str, help: str) -> object:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def peer(
    federation: Annotated[Path, typer.Argument(metavar="FEDERATION.toml")],
    certs: Annotated[str, _text("DIR", "This node's folder from `bridge-flower certs`.")] = "",
    insecure: Annotated[bool, typer.Option("--insecure", help="Plaintext, with no certs.")] = False,
    node: Annotated[str, _text("NAME", "Which node this is, if no certificate says.")] = "",
    listen: Annotated[str, _text("HOST:PORT", "Where to listen, if not at its address.")] = "",
    data: Annotated[str, _text("PATH", "This node's own samples.")] = "",
    data_dir: Annotated[str, _text("DIR", "Where the named data set is on this machine.")] = "",
    node_config: Annotated[str, _text("'KEY=VALUE ...'", "The app's context.node_config.")] = "",
    out: Annotated[str, _text("DIR", "Where to make the run's folder; runs by default.")] = "",
    stay: Annotated[
        bool, typer.Option("--stay", help="Once finished, stay online for latecomers.")
    ] = False,
    metrics: Annotated[str, _text("[HOST:]PORT", "Serve Prometheus; on loopback by default.")] = "",
) -> None:
    """Join a federation as one node, with no SuperLink.

    Started again, it goes on from its checkpoint. The exit codes are run's.
    """
    from bridge_flower.cli import display
    from bridge_flower.cli.peer_log import start_peer_log
    from bridge_flower.devices.fleet.peer import Peer
    from bridge_flower.devices.local.settings import DeviceSettings
    from bridge_flower.devices.notices import logger

    start_peer_log(logger)
    settings = DeviceSettings("", listen, certs, insecure, data, data_dir, out)
    member = Peer.open(federation, settings, node, node_config)
    display.introduce(member.plan)
    try:
        with display.progress(member.plan, "Waiting for neighbours") as watch:
            summary = member.run(watch, stay, metrics).summary
    except (AppError, ListenError) as error:  # a restart may mend these
        stop(f"Error: {error}", FAILED)
    display.summarise(member.plan, summary, member.folder.path)
    end_as(summary)
