"""`bridge-flower peer`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from bridge_flower.cli.exits import end_as, plain_errors
from bridge_flower.common import ConfigError


def _text(metavar: str, help: str) -> object:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def peer(
    federation: Annotated[Path, typer.Argument(metavar="FEDERATION.toml")],
    certs: Annotated[str, _text("DIR", "This node's folder from `bridge-flower certs`.")] = "",
    insecure: Annotated[bool, typer.Option("--insecure", help="Plaintext, with no certs.")] = False,
    node: Annotated[str, _text("NAME", "Which node this is, if no certificate says.")] = "",
    listen: Annotated[str, _text("HOST:PORT", "Where to listen, if not at its address.")] = "",
    data: Annotated[str, _text("FILE.npz", "This node's own samples.")] = "",
    data_dir: Annotated[str, _text("DIR", "Where the named data set is on this machine.")] = "",
    out: Annotated[str, _text("DIR", "Where to make the run's folder; runs by default.")] = "",
) -> None:
    """Join a federation as one node, with no SuperLink.

    Started again, it goes on from its checkpoint. The exit codes are run's.
    """
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or it logs each handshake that it refuses
    from bridge_flower.cli import display
    from bridge_flower.cli.peer_log import start_peer_log
    from bridge_flower.overlay.continuation import first_form_folder, peer_folder
    from bridge_flower.overlay.device import DeviceRecorder, warmed_up_host
    from bridge_flower.overlay.device_settings import DeviceSettings, credentials_from
    from bridge_flower.overlay.direct.overlay import DirectOverlay
    from bridge_flower.overlay.direct.transport import logger
    from bridge_flower.overlay.federation_file import read_federation
    from bridge_flower.runtime.loop import run_rounds

    start_peer_log(logger)
    with plain_errors():
        credentials = credentials_from(certs, insecure, node=True)
        if not (name := node or (credentials and credentials.node)):
            raise ConfigError("With --insecure, say which node this is: --node NAME.")
        settings = DeviceSettings("", listen, certs, insecure, data, data_dir, out)
        shared = read_federation(federation, lambda run: first_form_folder(settings, run, name))
        number, wiring = shared.wiring(name)
        settings = replace(settings, address=shared.addresses[name])
        plan, endpoint = settings.own_plan(shared.plan, number), settings.endpoint()
        folder = peer_folder(settings, shared.run, name, plan)
        display.introduce(plan)
        with display.progress(plan, "Waiting for neighbours") as watch:
            logger.info("Node %s is starting on %s.", name, endpoint.listen)
            host, recorder = warmed_up_host(plan), DeviceRecorder(plan, folder, watch)
            overlay = DirectOverlay(
                wiring, endpoint, host.like().nbytes, plan.config.rounds, lambda: recorder.progress
            )
            run_rounds(host, overlay, recorder)
        display.summarise(plan, recorder.result.summary, folder.path)
    end_as(recorder.result.summary)
