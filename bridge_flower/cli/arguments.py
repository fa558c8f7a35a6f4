"""The arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from bridge_flower.runtime.config.keys import Config

ConfigArguments = Annotated[
    list[str] | None, typer.Argument(metavar="[CONFIG.toml] [KEY=VALUE ...]")
]
Assignments = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE ...]")]
Cluster = Annotated[
    str | None, typer.Option(metavar="RAY", help="Use the Ray cluster at HOST:PORT.")
]


def config_in(arguments: list[str] | None, **overrides: Any) -> "Config":
    from bridge_flower.runtime.config.reading import config_of, parse_assignments, read_keys

    from_file, arguments = {}, arguments or []
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        from_file, arguments = read_keys(Path(arguments[0])), arguments[1:]
    return config_of(from_file, parse_assignments(arguments), overrides)
