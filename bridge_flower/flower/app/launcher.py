"""`flwr run` on a SuperLink of its own, or a Ray of its own. Each is gone when the work is."""

import math
import os
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import tomli_w

from bridge_flower.common import require
from bridge_flower.flower.app.app_file import app_file
from bridge_flower.flower.version import check_launcher_version
from bridge_flower.gpu import CPU
from bridge_flower.rules.threads import cores
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.folder import LOG, RunFolder
from bridge_flower.runtime.results.recorder import record_early_end
from bridge_flower.runtime.results.run_recorder import HostRecorder, Watch
from bridge_flower.stopping import raise_if_stopped
from bridge_flower.tasks.data.datasets import cache_home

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
        with HostRecorder(plan, folder).open():  # refuses a bad checkpoint before Ray starts
            pass
    with folder.open_log(again=bool(config.resume)) as log, tempfile.TemporaryDirectory() as app:
        Path(app, "pyproject.toml").write_text(app_file(config), encoding="utf-8")
        flags = federation(max(1, config.hosts), config.device != CPU, bool(ray_address))
        if config.resume or config.app:  # only an override counts when it equals the default
            Path(app, "keys.toml").write_text(tomli_w.dumps(config.keys()), encoding="utf-8")
            flags += ["--run-config", str(Path(app, "keys.toml"))]
        try:
            with flwr_run([app, *flags], log, ray_address=ray_address) as flower:
                _follow(flower, folder, watch)
        except KeyboardInterrupt as interrupt:
            record_early_end(folder, interrupt)
            raise
    record_early_end(folder, RuntimeError("Flower stopped before the run ended"))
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
    if not cluster:
        keys += f" init-args-num-cpus={cores()}"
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
    check_launcher_version()
    home = _private_home()
    (home / "supernodes").write_text("\n".join(node_configs))
    with _supervised(home, ["flwr", *arguments], log, {}, ray_address) as supervisor:
        yield supervisor


@contextmanager
def private_ray(cpus: int, log: IO[bytes], variables: Mapping[str, str]) -> Iterator[str]:
    """Start Ray on loopback, and yield its address. It ends with the block, or with this process.

    `variables` are added to the environment of its workers.
    """
    require("ray", "A sweep or an audit")
    home = _private_home()
    with _supervised(home, ["ray", str(cpus)], log, variables) as supervisor:
        while not (home / "address").exists():
            if supervisor.poll() is not None:
                raise ConnectionError(f"Ray did not start. See {log.name}.")
            time.sleep(_POLL)
        yield (home / "address").read_text()


def _private_home() -> Path:
    # Ray's sockets live here, and a socket's path may have only about 100 characters.
    home = Path(tempfile.mkdtemp(prefix="bf", dir="/tmp"))
    # Without this file, Ray asks cloud metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return home


@contextmanager
def _supervised(
    home: Path,
    arguments: Sequence[str],
    log: IO[bytes],
    variables: Mapping[str, str],
    ray_address: str = "",
) -> Iterator["subprocess.Popen[bytes]"]:
    supervisor = subprocess.Popen(
        [
            sys.executable,
            "-P",
            str(Path(__file__).with_name("supervisor.py")),
            str(home),
            *arguments,
        ],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        env={**_environment(home, ray_address), **variables},
        start_new_session=True,  # Ctrl-C comes to us alone
    )
    try:
        yield supervisor
    finally:
        supervisor.communicate()  # closes its input, which is its sign to end everything


def _environment(home: Path, ray_address: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}

    def first(name: str, entry: str, separator: str = os.pathsep) -> dict[str, str]:
        return {name: separator.join(filter(None, [entry, inherited.get(name)]))}

    own_ray = {"RAY_TMPDIR": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on loopback
    return inherited | {
        "HOME": str(home),
        "FLWR_HOME": str(home),
        # What would have been found through the real home.
        "XDG_CACHE_HOME": str(cache_home()),
        "PYTHONUSERBASE": site.getuserbase(),
        # Nothing is reported to anyone.
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        **({"RAY_ADDRESS": ray_address} if ray_address else own_ray),
        **first("NO_PROXY", "127.0.0.1,localhost", ","),
        **first("no_proxy", "127.0.0.1,localhost", ","),
        **first("PATH", sysconfig.get_path("scripts")),
        "PYTHONUNBUFFERED": "1",
    }


def _follow(flower: "subprocess.Popen[bytes]", folder: RunFolder, watch: Watch) -> None:
    seen, ended = 0, False
    while not ended:
        raise_if_stopped()
        time.sleep(_POLL)
        ended = flower.poll() is not None or not folder.running
        for row in folder.rows(seen):
            watch(row)
            seen += 1
    if folder.summary().get("status") == "failed":
        with suppress(subprocess.TimeoutExpired):
            flower.wait(_TRACEBACK_SECONDS)
