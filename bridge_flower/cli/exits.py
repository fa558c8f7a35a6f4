"""How a command ends."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import typer

from bridge_flower.common import ConfigError, StorageError
from bridge_flower.common.stopping import stop_on_signals

FAILED, BAD_INPUT, DIVERGED, INTERRUPTED = 1, 2, 3, 130


@contextmanager
def plain_errors() -> Iterator[None]:
    """End on a user's mistake, Ctrl-C or SIGTERM with one line and a true exit code."""
    try:
        with stop_on_signals():
            yield
    except ConfigError as error:
        stop(f"Error: {error}", BAD_INPUT)
    except (ConnectionError, StorageError) as error:
        stop(f"Error: {error}", FAILED)
    except KeyboardInterrupt:
        stop("Interrupted.", INTERRUPTED)


def end_as(summary: Mapping[str, Any]) -> None:
    if summary["status"] != "completed":
        stop(
            f"Error: {summary['message']}", DIVERGED if summary["status"] == "diverged" else FAILED
        )


def stop(message: str, code: int) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(code)
