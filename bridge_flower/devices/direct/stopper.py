"""A process that passes `flwr stop` on to the devices, once the ServerApp is gone.

The ServerApp cannot do it: Flower may end it without unwinding, and before a device has started.
Flower ends it in the same way in an outage, which the devices are to outlive, and gives no reason.
But a SuperLink that dies takes the ServerApp's parent too, and one that drops a run for its missed
heartbeats has not answered the ServerApp for a while before.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple

import psutil

from bridge_flower.devices.direct.watcher import Watcher
from bridge_flower.devices.trust.identity import Credentials

_SETTLE, _KEEP_TRYING = 2.0, 60.0
_OUTAGE = 30.0
"""Seconds. Flower drops a run 60 s after a heartbeat, and those are at most 22.5 s apart."""


class Stopper:
    """Stops the run when this process ends or calls `release`, unless it has called `cancel`.

    It tries to reach each device for `patience` seconds, and for at least a minute.
    """

    def __init__(
        self,
        run: str,
        addresses: Mapping[str, str],
        credentials: Credentials | None,
        patience: float = 0,
    ) -> None:
        pems = credentials and [pem.decode() for pem in astuple(credentials)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            text=True,
        )
        assert self._process.stdin
        self._pipe = self._process.stdin
        self._tell([os.getppid(), run, dict(addresses), pems, max(patience, _KEEP_TRYING)])

    def superlink_answered(self, asked: float) -> None:
        """Note when the call began, by the wall clock, which also runs while a machine sleeps."""
        self._tell(asked)

    def release(self) -> None:
        with suppress(BrokenPipeError):
            self._pipe.close()

    def cancel(self) -> None:
        self._process.kill()
        self._process.wait()
        self.release()

    def _tell(self, value: object) -> None:
        with suppress(BrokenPipeError):  # the run is not to end because its stopper was killed
            print(json.dumps(value), file=self._pipe, flush=True)


def _main() -> None:
    parent_id, run, addresses, pems, patience = json.loads(sys.stdin.readline())
    parent, answered = psutil.Process(parent_id), time.time()
    for line in sys.stdin:
        answered = float(line)
    if time.time() > answered + _OUTAGE:
        return
    time.sleep(_SETTLE)
    if not parent.is_running() or parent.status() == psutil.STATUS_ZOMBIE:
        return
    deadline, heard = time.monotonic() + patience, set[str]()
    with Watcher(run, addresses, pems and Credentials(*map(str.encode, pems))) as watcher:
        while len(heard := heard | watcher.stop()) < len(addresses) and time.monotonic() < deadline:
            time.sleep(0.5)


if __name__ == "__main__":
    _main()
