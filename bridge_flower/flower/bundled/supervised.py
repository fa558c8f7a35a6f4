"""Starting processes that cannot outlive this one."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO


def private_folder() -> Path:
    # Ray's sockets may live here, and a socket's path may have only about 100 characters.
    return Path(tempfile.mkdtemp(prefix="bf", dir="/tmp"))


@contextmanager
def supervised(
    folder: Path,
    arguments: Sequence[str],
    log: IO[bytes],
    variables: Mapping[str, str],
    descriptors: Sequence[int] = (),
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run `supervisor.py`, whose processes and folder go with the block, or with this process."""
    script = Path(__file__).with_name("supervisor.py")
    supervisor = subprocess.Popen(
        [sys.executable, "-P", str(script), str(folder), *arguments],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        pass_fds=descriptors,
        env={**_environment(), **variables},
        start_new_session=True,  # Ctrl-C comes to us alone
    )
    try:
        yield supervisor
    finally:
        supervisor.communicate()  # closes its input, which is its sign to end everything


def _environment() -> dict[str, str]:
    def first(name: str, entry: str, separator: str = os.pathsep) -> dict[str, str]:
        return {name: separator.join(filter(None, [entry, os.environ.get(name)]))}

    return os.environ | {
        # Nothing is reported to anyone.
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        **first("NO_PROXY", "127.0.0.1,localhost", ","),
        **first("no_proxy", "127.0.0.1,localhost", ","),
        **first("PATH", sysconfig.get_path("scripts")),
        "PYTHONUNBUFFERED": "1",
    }
