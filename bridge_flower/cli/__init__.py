"""The `bridge-flower` command. Each subcommand imports its work late, so that --help is quick."""

import atexit
import gc
import io
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from bridge_flower.cli.devices.certs import certs
from bridge_flower.cli.devices.fleet import fleet
from bridge_flower.cli.devices.peer import peer
from bridge_flower.cli.devices.schema import schema
from bridge_flower.cli.devices.watch import status, watch
from bridge_flower.cli.exits import PlainErrors
from bridge_flower.cli.init import init
from bridge_flower.cli.lab.audit import audit
from bridge_flower.cli.lab.bench import bench
from bridge_flower.cli.lab.check import check
from bridge_flower.cli.lab.report import report
from bridge_flower.cli.lab.sweep import sweep
from bridge_flower.cli.listing import list_
from bridge_flower.cli.run import run

app = typer.Typer(
    cls=PlainErrors,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(audit)
app.command()(run)
app.command()(init)
app.command()(check)
app.command()(sweep)
app.command()(report)
app.command("list")(list_)
app.command()(peer)
app.command()(certs)
app.add_typer(fleet, name="fleet")
app.command()(schema)
app.command()(status)
app.command()(watch)
app.command()(bench)


def _show_version(asked: bool) -> None:
    if asked:
        print(version("bridge-flower"))
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Byzantine-resilient decentralised learning for Flower."""
    if context.invoked_subcommand in ("peer", "fleet", "status", "watch"):
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or it logs each handshake that it refuses


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack the letters of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    # A user's app runs in this process, and Flower Datasets would report what it loads.
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
    # Python's last collections would walk all of torch's objects, which takes about two seconds.
    atexit.register(gc.freeze)
    app()
