"""`bridge-flower watch`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from bridge_flower.cli.status import Certs, Insecure, certs_or_default
from bridge_flower.common import ConfigError
from bridge_flower.common.stopping import raise_if_stopped


def watch(
    source: Annotated[Path, typer.Argument(metavar="FEDERATION.toml|RUN_FOLDER")],
    certs: Certs = "",
    insecure: Insecure = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8765,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", help="The pause between two looks.")
    ] = 2.0,
) -> None:
    """Serve a live page of a federation, or of a run's folder, to this machine only."""
    from bridge_flower.lab.watch.server import serving_page

    if not 0.1 <= interval <= 3600:
        raise ConfigError(f"--interval must be from 0.1 to 3600 seconds, not {interval}.")
    if not (source := source.expanduser()).exists():
        raise ConfigError(f"{source} does not exist. Give a federation file or a run's folder.")
    if not source.is_dir():
        from bridge_flower.lab.watch.federation import FederationFollower

        look = FederationFollower(source, certs_or_default(certs, insecure), insecure).view
    elif certs or insecure:
        raise ConfigError(f"{source} is a folder, which needs neither --certs nor --insecure.")
    else:
        from bridge_flower.lab.watch.run import RunFollower

        look = RunFollower(source).view
    with serving_page(port) as server:
        url = f"http://127.0.0.1:{server.server_port}/"
        print(f"Open {url} in a browser. Ctrl-C stops it.", flush=True)
        while True:
            server.show(look())
            raise_if_stopped()
            time.sleep(interval)
