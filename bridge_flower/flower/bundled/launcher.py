"""`flwr run` on a SuperLink and a Ray of its own, closed to other users and gone afterwards."""

import json
import math
import secrets
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import flwr
import tomli_w

from bridge_flower.common import ConfigError
from bridge_flower.common.stopping import raise_if_stopped
from bridge_flower.common.threads import cores
from bridge_flower.flower.bundled.pyproject import pyproject_text
from bridge_flower.flower.bundled.supervised import private_folder, supervised
from bridge_flower.flower.direct_setup import OWN_RAY
from bridge_flower.runtime.control import needs_control
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.folder import LOG, RunFolder
from bridge_flower.runtime.results.metrics import Watch
from bridge_flower.runtime.results.simulation import opened
from bridge_flower.tasks.repair.final import logger as ending_log

KEEP_GPUS = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
"""Without this in its own environment, a Ray worker that reserves no GPU is shown none."""

_NEEDS_FLOWER = (1, 42)
"""Its programs' flags and ports change between versions. The drop-ins run on older ones."""
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "no_grpc_proxy": "127.0.0.1"}
_RAY_HEAD = Path(__file__).with_name("ray_head.py")
_RAY_STARTS = 3
"""Ray gives up if its agents need over 15 s to load, as they may on a busy machine."""
_POLL = 0.1
_TRACEBACK_SECONDS = 10.0
"""Seconds that Flower gets to log the traceback of a run that failed."""


def run_in_flower(
    plan: Plan, folder: RunFolder, watch: Watch, ray_address: str = ""
) -> dict[str, Any]:
    """Run a plan in Flower's simulation engine, and return its summary.

    The outcome is read from the results, because `flwr run` exits with 0 whatever happens.
    """
    config = plan.config.model_copy(update={"out": str(folder.path)})
    if config.resume:
        with opened(plan, folder):  # refuses a bad checkpoint before Ray starts
            pass
    with folder.open_log(again=bool(config.resume)) as log, tempfile.TemporaryDirectory() as app:
        Path(app, "pyproject.toml").write_text(pyproject_text(config), encoding="utf-8")
        # Ray shows a host only the GPU that it reserves, so `cuda:N` reserves none.
        flags = federation(max(1, config.hosts), config.device == "cuda", bool(ray_address))
        if config.resume or config.app:  # only an override counts when it equals the default
            Path(app, "keys.toml").write_text(tomli_w.dumps(config.keys()), encoding="utf-8")
            flags += ["--run-config", str(Path(app, "keys.toml"))]
        try:
            with flwr_run([app, *flags], log, ray_address=ray_address) as flower:
                _follow(flower, plan, folder, watch)
        except (KeyboardInterrupt, ConnectionError) as cause:
            folder.record_early_end(cause)
            raise
    folder.record_early_end(RuntimeError("Flower stopped before the run ended"))
    summary = folder.summary()
    if summary["status"] == "failed":
        summary["message"] = f"{summary['message'].rstrip('.')}. See {folder.path / LOG}."
    return summary


def federation(supernodes: int, gpu: bool = False, cluster: bool = False) -> list[str]:
    """Return the flags of `flwr run` for so many SuperNodes, which share this machine evenly.

    On a cluster each takes one core, and one GPU if it needs any.
    """
    cpus = 1 if cluster else max(1, cores() // supernodes)
    keys = f"num-supernodes={supernodes} client-resources-num-cpus={cpus}"
    if gpu:
        import torch

        sharing = 1 if cluster else math.ceil(supernodes / torch.cuda.device_count())
        keys += f" client-resources-num-gpus={max(1, 1000 // sharing) / 1000}"
    return ["--federation-config", keys]


@contextmanager
def flwr_run(
    arguments: Sequence[str],
    log: IO[bytes],
    node_configs: Sequence[str] = (),
    ray_address: str = "",
) -> Iterator["subprocess.Popen[bytes]"]:
    """Start `flwr run --stream`. All its processes end with the block, or with this process.

    With `node_configs` it runs on real SuperNodes, one for each, and not in a simulation. With
    `ray_address` the simulation runs on that cluster, and not on a Ray of its own.
    """
    _check_version()
    with ExitStack() as stack:
        variables, for_workers = {"RAY_ADDRESS": ray_address}, KEEP_GPUS
        if not (ray_address or node_configs):
            token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
            address = stack.enter_context(private_ray(cores(), log, token))
            variables = {"RAY_ADDRESS": address, OWN_RAY: "1"} | token | _LOOPBACK_ONLY
            for_workers = for_workers | {"HOME": str(Path.home())}
        folder = private_folder()
        (folder / "supernodes").write_text("\n".join(node_configs))
        # Flower calls `ray.init`, which adds this to what Flower asks for.
        job = {"runtime_env": {"env_vars": for_workers}}
        variables |= {"FLWR_HOME": str(folder), "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(job)}
        variables |= KEEP_GPUS  # or Ray warns of GPUs
        yield stack.enter_context(supervised(folder, ["flwr", *arguments], log, variables))


@contextmanager
def private_ray(cpus: int, log: IO[bytes], variables: Mapping[str, str]) -> Iterator[str]:
    """Start Ray, and yield its address. It ends with the block, or with this process.

    `variables` are added to the environment of all its processes.
    """
    head = ["command", sys.executable, "-P", str(_RAY_HEAD), str(cpus)]
    for _ in range(_RAY_STARTS):
        home = private_folder()
        # Without this file in its home, Ray asks cloud metadata addresses where it is running.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        own = {"HOME": str(home), "RAY_TMPDIR": str(home), "PYTHONUSERBASE": site.getuserbase()}
        with supervised(home, head, log, {**own, **_LOOPBACK_ONLY, **variables}) as ray:
            while ray.poll() is None:
                if (home / "address").exists():
                    yield (home / "address").read_text()
                    return
                raise_if_stopped()
                time.sleep(_POLL)
    raise ConnectionError(f"Ray did not start. See {log.name}.")


def _check_version() -> None:
    if tuple(map(int, flwr.__version__.split(".")[:2])) < _NEEDS_FLOWER:
        raise ConfigError(
            f"Starting Flower from bridge-flower needs flwr {'.'.join(map(str, _NEEDS_FLOWER))}, "
            f"and this is {flwr.__version__}. Upgrade flwr, or run in process, on one host."
        )


def _follow(flower: "subprocess.Popen[bytes]", plan: Plan, folder: RunFolder, watch: Watch) -> None:
    seen, ended, last = 0, False, -1
    while not ended:
        raise_if_stopped()
        time.sleep(_POLL)
        ended = flower.poll() is not None or not folder.running
        for row in folder.rows(seen):
            watch(row)
            if (plan.repairs or needs_control(plan)) and last < row.round == plan.config.rounds:
                ending_log.info("The rounds are done. %s tells what is left to do", LOG)
            seen, last = seen + 1, row.round
    if folder.summary().get("status") == "failed":
        with suppress(subprocess.TimeoutExpired):
            flower.wait(_TRACEBACK_SECONDS)
