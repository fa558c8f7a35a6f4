"""How a command ends."""

import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from bridge_flower.common import ConfigError, StorageError, refuse_if_not_installed
from bridge_flower.common.stopping import stop_on_signals

FAILED, BAD_INPUT, DIVERGED, INTERRUPTED = 1, 2, 3, 130


class PlainErrors(TyperGroup):
    """Ends any command on a user's mistake, Ctrl-C or SIGTERM with one line and a true code."""

    def invoke(self, ctx: Any) -> Any:
        try:
            with stop_on_signals():
                try:
                    return super().invoke(ctx)
                except ModuleNotFoundError as error:  # the device install leaves some out
                    refuse_if_not_installed(error, "This command")
                    raise
        except ConfigError as error:
            stop(f"Error: {error}", BAD_INPUT)
        except (ConnectionError, StorageError) as error:
            stop(f"Error: {error}", FAILED)
        except KeyboardInterrupt:
            stop("Interrupted.", INTERRUPTED)


def end_as(summary: Mapping[str, Any]) -> None:
    if summary["status"] != "completed":
        code = DIVERGED if summary["status"] == "diverged" else FAILED
        stop(f"Error: {summary['message']}", code)


def stop(message: str, code: int) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(code)
