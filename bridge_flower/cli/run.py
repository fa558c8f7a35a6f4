"""`bridge-flower run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from bridge_flower.cli.arguments import ConfigArguments, config_in
from bridge_flower.cli.exits import end_as
from bridge_flower.common import ConfigError, require


def run(
    arguments: ConfigArguments = None,
    flower: Annotated[
        bool, typer.Option("--flower", help="Run in Flower's simulation engine.")
    ] = False,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Never start Flower: one host, in this process.")
    ] = False,
    resume: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Continue a run from its checkpoint.")
    ] = None,
    address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Run the hosts on this Ray cluster.")
    ] = "",
    keys: Annotated[bool, typer.Option("--keys", help="List the keys, and stop.")] = False,
) -> None:
    """Run a simulation, and write its results to a new folder.

    It runs in this process, unless --flower, --address or several hosts call for Flower's engine.

    Exits with 0 if it completed, 1 if it failed, 2 on bad input, 3 if it diverged, and 130 if it
    was interrupted.
    """
    if keys:
        from bridge_flower.cli.display import list_keys

        list_keys()
    else:
        end_as(_simulate(arguments or [], flower, in_process, resume, address))


def _simulate(
    arguments: list[str], flower: bool, in_process: bool, resume: Path | None, address: str
) -> dict[str, Any]:
    from bridge_flower.cli import display
    from bridge_flower.common.gpu import open_gpu
    from bridge_flower.common.threads import cores
    from bridge_flower.devices.direct.wiring import check_all_at_once
    from bridge_flower.flower.bundled.launcher import run_in_flower
    from bridge_flower.runtime.control import Controls
    from bridge_flower.runtime.planning.make import make_plan
    from bridge_flower.runtime.planning.plan import Plan
    from bridge_flower.runtime.results.folder import RunFolder
    from bridge_flower.runtime.search.run import run_search
    from bridge_flower.runtime.search.trials import ScaleSearch
    from bridge_flower.runtime.simulate import check_one_host, run_in_process

    if flower and in_process:
        raise ConfigError("--flower and --in-process exclude each other. Leave out one.")
    resumed = {"resume": resume} if resume else {}
    search = ScaleSearch.of(config := config_in(arguments, **resumed))
    plan = make_plan(search.at_defaults if search else config)
    if address:
        _check_cluster(address, plan.config.overlay, in_process)
    else:
        open_gpu(plan.config.device)
    if plan.config.overlay == "direct":
        check_all_at_once(plan.config.hosts, cores())
    if in_process:
        check_one_host(plan)
    if flower := flower or bool(address) or plan.config.hosts > 1:
        require("ray", "Flower's simulation engine")
    folder, controls = RunFolder.make(plan.config), Controls()

    def run_one(plan: Plan, folder: RunFolder) -> dict[str, Any]:
        if search:
            print(f"Trying attack-scale={plan.config.attack_scale}", flush=True)
        opening = "Starting Flower" if flower else "Starting"
        with display.progress(plan, opening) as watch:
            if flower:
                return run_in_flower(plan, folder, watch, address)
            return run_in_process(plan, watch, folder, controls).summary

    display.introduce(plan)
    summary = run_search(search, plan, folder, run_one) if search else run_one(plan, folder)
    display.summarise(plan, summary, folder.path)
    return summary


def _check_cluster(address: str, overlay: str, in_process: bool) -> None:
    from bridge_flower.flower.direct_setup import ONE_MACHINE
    from bridge_flower.lab.sweep.cluster import check_address

    if in_process:
        raise ConfigError("--in-process uses no cluster. Leave out that, or --address.")
    if address.startswith("ray://"):
        raise ConfigError("A run starts on a machine of the cluster. Give --address HOST:PORT.")
    if overlay == "direct":
        raise ConfigError(ONE_MACHINE)
    check_address(address)
