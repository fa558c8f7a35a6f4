"""`bridge-flower schema`."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer

from bridge_flower.cli.terminal import warn
from bridge_flower.common import ConfigError, os_errors, spelled

_OUT = Path("schema.json")


def schema(
    arguments: Annotated[list[str], typer.Argument(metavar="PATH ... [KEY=VALUE ...]")],
    out: Annotated[Path, typer.Option(metavar="FILE.json", help="Where to write it.")] = _OUT,
) -> None:
    """Make the schema by which devices read their own data alike.

    Each PATH is data in any form that `dataset` takes, or the .json schema of one device. Several
    are merged. The keys are those for reading data, such as label and ignore.
    """
    from bridge_flower.data.files.summaries import merge, summarise
    from bridge_flower.data.reading import Reading
    from bridge_flower.data.schema import load_schema
    from bridge_flower.runtime.config.keys import make_config
    from bridge_flower.runtime.config.reading import parse_assignments
    from bridge_flower.runtime.planning.data import check_agrees, reading_of

    paths = [word for word in arguments if "=" not in word or Path(word).exists()]
    keys = parse_assignments(word for word in arguments if word not in paths)
    known = [spelled(field.name) for field in fields(Reading) if field.name != "data_format"]
    if others := keys.keys() - known:
        raise ConfigError(f"A schema has no key {min(others)}. It has {', '.join(known)}.")
    if not paths or out.suffix.lower() != ".json":
        raise ConfigError("Give the PATH of some data, and an --out that ends in .json.")
    config, schemas = make_config(keys), {}
    for path in paths:
        if path.lower().endswith(".json"):
            schemas[path] = load_schema(path)
            check_agrees(config, schemas[path])
            continue
        schemas[path], warnings = summarise(Path(path).expanduser(), reading_of(config))
        warn(warnings)
    made = load_schema(merge(schemas).text())
    # A schema is part of a run's identity, so one that is in use must not be replaced.
    failure = os_errors(f"Cannot write {out}", "Set another --out.")
    with failure, out.expanduser().open("x", encoding="utf-8") as file:
        file.write(made.text(indent=2) + "\n")
    features = f"{len(made.columns)} columns" if made.columns else f"shape {made.shape}"
    labels = f"the classes {made.classes!s:.200}" if made.classes else "a regression"
    print(f"Made {out} from {made.rows:,} training samples: {features}, and {labels}.")
