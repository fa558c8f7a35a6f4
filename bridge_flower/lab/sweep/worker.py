"""One cell's run, wherever it takes place. It hands back its files, for the driver to write."""

import tempfile
import traceback
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bridge_flower.common import AppError, ConfigError
from bridge_flower.lab.sweep.users_files import app_digest
from bridge_flower.runtime.config.keys import Config, make_config
from bridge_flower.runtime.control import Controls
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.results.folder import SUMMARY, RunFolder, summary_bytes
from bridge_flower.runtime.simulate import run_in_process

Files = dict[str, bytes]
TRACEBACK = "traceback.txt"
APP_RAISED, REFUSED = "app", "config"
"""The `cause` in a failed cell's summary: the user's app raised, or the keys cannot be honoured."""
WORKER_DIED = "Its worker died. If memory ran out, lower --jobs."
_CONTROLS = Controls()
"""A worker lasts for one sweep, and its cells share these."""


def serve(descriptor: int) -> None:
    """Run each cell that comes through a pipe, as a local worker does."""
    with Connection(descriptor) as pipe, suppress(EOFError):
        while True:
            pipe.send(run_cell(*pipe.recv()))


def run_cell(keys: Mapping[str, Any], digest: str = "") -> Files:
    """`digest` is the `app_digest` that the cell's app must still have."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            config = make_config(keys, {"checkpoint-every": 0})
            if digest and (fault := _other_app(config, digest)):
                return failure(fault)
            folder = RunFolder(Path(scratch), brief=True)
            run_in_process(make_plan(config), folder=folder, controls=_CONTROLS)
        except AppError as error:
            return failure(str(error).partition("\n")[0], f"{error}\n", APP_RAISED)
        except ConfigError as error:
            return failure(str(error), traceback.format_exc(), REFUSED)
        except (Exception, SystemExit) as error:  # users' code may raise anything
            return failure(f"{type(error).__name__}: {error}", traceback.format_exc())
        return {file.name: file.read_bytes() for file in Path(scratch).iterdir()}


def failure(message: str, details: str = "", cause: str = "") -> Files:
    summary = {"status": "failed", "message": " ".join(message.split())}
    summary |= {"cause": cause} if cause else {}
    files = {SUMMARY: summary_bytes(summary)}
    return files | ({TRACEBACK: details.encode(errors="replace")} if details else {})


def _other_app(config: Config, digest: str) -> str:
    """Say why the app here is not the one that the cell is named after, if it is not."""
    if not Path(config.app).is_dir():
        return f"Its worker has no folder {config.app}. Put the app there on every machine."
    with suppress(ConfigError):
        if app_digest(config.app, config.app_config) == digest:
            return ""
    return (
        f"The app in {config.app} has changed since the command began, or is another version on "
        "the worker's machine."
    )
