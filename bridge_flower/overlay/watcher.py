"""Following a direct run, and stopping it. Flower can do neither while a message is held."""

import json
import subprocess
import sys
import time
from collections.abc import Collection, Mapping
from dataclasses import astuple
from typing import Any, Self

import grpc

from bridge_flower.overlay.identity import WATCHER, Credentials, tls_name
from bridge_flower.overlay.outbox import STOP
from bridge_flower.overlay.transport import call, dial
from bridge_flower.overlay.wiring import run_id

_TIMEOUT, _KEEP_STOPPING = 2.0, 60.0
_MAX_PROGRESS = 10_000


class Watcher:
    def __init__(
        self, run: str, addresses: Mapping[str, str], credentials: Credentials | None
    ) -> None:
        self._run = run_id(run)
        self._order = (
            run,
            dict(addresses),
            credentials and [p.decode() for p in astuple(credentials)],
        )
        self._channels = {
            name: dial(address, tls_name(name), credentials) for name, address in addresses.items()
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for channel in self._channels.values():
            channel.close()

    def progress(self) -> dict[str, dict[str, Any]]:
        """Return what each node that answers says of itself, which may be a lie."""
        return self._ask_all(b"")

    def stop(self, expected: Collection[str] = ()) -> set[str]:
        """Stop the run, and return the nodes that heard.

        An `expected` node that did not may still be starting. Flower gives a stopped ServerApp
        only seconds, so a process of its own goes on trying them for a minute.
        """
        heard = set(self._ask_all(STOP))
        run, addresses, credentials = self._order
        if rest := {name: addresses[name] for name in set(expected) - heard}:
            heir = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            assert heir.stdin
            with heir.stdin:
                heir.stdin.write(json.dumps([run, rest, credentials]).encode())
        return heard

    def _ask_all(self, order: bytes) -> dict[str, dict[str, Any]]:
        # All the calls are under way before any is waited for, so they share one timeout.
        streams = {
            name: call(channel, "Watch", iter([self._run + order]), WATCHER, _TIMEOUT)
            for name, channel in self._channels.items()
        }
        answers = {name: _read(stream) for name, stream in streams.items()}
        return {name: answer for name, answer in answers.items() if isinstance(answer, dict)}


def _read(stream: Any) -> object:
    try:
        return json.loads(next(stream, b"")[:_MAX_PROGRESS])
    except (grpc.RpcError, ValueError, RecursionError):
        return None
    finally:
        stream.cancel()


def _keep_stopping() -> None:
    run, addresses, pems = json.load(sys.stdin)
    deadline, heard = time.monotonic() + _KEEP_STOPPING, set[str]()
    with Watcher(run, addresses, pems and Credentials(*map(str.encode, pems))) as watcher:
        while len(heard := heard | watcher.stop()) < len(addresses) and time.monotonic() < deadline:
            time.sleep(0.5)


if __name__ == "__main__":
    _keep_stopping()
