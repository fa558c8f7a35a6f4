"""`bridge-flower peer`. Each line of its log has the time, and no failed write can end it."""

import logging
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from bridge_flower.cli.exits import FAILED, end_as, stop
from bridge_flower.common import AppError, ListenError, UnreadableError


def _text(metavar: str, help: str) -> object:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def peer(
    federation: Annotated[Path, typer.Argument(metavar="FEDERATION.toml")],
    certs: Annotated[str, _text("DIR", "This node's folder from `bridge-flower certs`.")] = "",
    insecure: Annotated[bool, typer.Option("--insecure", help="Plaintext, with no certs.")] = False,
    node: Annotated[str, _text("NAME", "Which node this is, if no certificate says.")] = "",
    listen: Annotated[str, _text("HOST:PORT", "Where to listen, if not at its address.")] = "",
    data: Annotated[str, _text("PATH", "This node's own samples.")] = "",
    window: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="N",
            help="How many of its latest samples to keep. By default, all that it first had, and "
            "at least 100,000.",
            show_default=False,
        ),
    ] = 0,
    data_dir: Annotated[str, _text("DIR", "Where the named data set is on this machine.")] = "",
    trusted: Annotated[str, _text("PATH", "This node's own value of the key trusted.")] = "",
    node_config: Annotated[str, _text("'KEY=VALUE ...'", "The app's context.node_config.")] = "",
    out: Annotated[str, _text("DIR", "Where to make the run's folder; runs by default.")] = "",
    stay: Annotated[
        bool, typer.Option("--stay", help="Once finished, stay online for latecomers.")
    ] = False,
    metrics: Annotated[str, _text("[HOST:]PORT", "Serve Prometheus; on loopback by default.")] = "",
) -> None:
    """Join a federation as one node, with no SuperLink.

    Started again, it goes on from its checkpoint. The exit codes are run's.
    """
    from bridge_flower.cli import display
    from bridge_flower.devices.fleet.peer import Peer
    from bridge_flower.devices.local.settings import DeviceSettings
    from bridge_flower.devices.notices import logger

    _start_log(logger)
    settings = DeviceSettings("", listen, certs, insecure, data, data_dir, out, trusted)
    try:
        member = Peer.open(federation, settings, node, node_config, window)
    except UnreadableError as error:  # so that a service is started again
        stop(f"Error: {error}", FAILED)
    display.introduce(member.plan)
    try:
        with display.progress(member.plan, "Waiting for neighbours") as watch:
            summary = member.run(watch, stay, metrics).summary
    except (AppError, ListenError) as error:  # a restart may mend these
        stop(f"Error: {error}", FAILED)
    display.summarise(member.plan, summary, member.folder.path)
    end_as(summary)


def _start_log(logger: logging.Logger) -> None:
    """It lasts as long as the process, whose last flush could otherwise change the exit code."""
    if not isinstance(sys.stderr, _Stream):
        out, err = sys.stdout, sys.stderr
        sys.stdout, sys.stderr = _Stream(out, "stdout", err), _Stream(err, "stderr", out)
        # A bar redraws its line, so on a terminal only the log's own lines get the time.
        _HANDLER.stamps = sys.stderr.isatty()
        sys.stderr.stamps = not _HANDLER.stamps
    logger.addHandler(_HANDLER)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # an app loads Flower, whose own handler would repeat each line


class _Stream:
    """Drops what its stream will not take, and says so once on the other."""

    stamps = False

    def __init__(self, stream: TextIO | None, name: str, other: TextIO | None) -> None:
        self._stream, self._name, self._other = stream, name, other
        self._has_warned = self._in_line = False

    def write(self, text: str) -> int:
        stamped = ""
        for line in text.splitlines(keepends=True):
            stamped += f"{_now()} {line}" if self.stamps and not self._in_line else line
            self._in_line = not line.endswith("\n")
        self._attempt("write", stamped)
        return len(text)

    def flush(self) -> None:
        self._attempt("flush")

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, method: str, *arguments: str) -> None:
        try:
            if self._stream is not None:
                getattr(self._stream, method)(*arguments)
        except OSError as error:
            if self._other is not None and not self._has_warned:
                self._has_warned = True
                warning = f"Warning: cannot write to {self._name} ({error.strerror}). Going on."
                with suppress(OSError):
                    print(_now(), warning, file=self._other, flush=True)


class _Handler(logging.Handler):
    stamps = False

    def emit(self, record: logging.LogRecord) -> None:
        # While a bar shows, `sys.stderr` is the bar's, which prints above it.
        time = f"{_now()} " if self.stamps else ""
        sys.stderr.write(f"{time}{self.format(record)}\n")


_HANDLER = _Handler()


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")
