"""`bridge-flower schema`."""

from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bridge_flower.cli.terminal import warn
from bridge_flower.common import ConfigError, os_errors, spelled

if TYPE_CHECKING:
    from bridge_flower.data.schema import Schema
    from bridge_flower.runtime.config.keys import Config

Classes = Annotated[
    list[str] | None, typer.Option("--class", metavar="NAME", help="A class to add.")
]
Values = Annotated[
    list[str] | None, typer.Option("--value", metavar="COLUMN=TEXT", help="A value to add.")
]
_OUT = Path("schema.json")


def schema(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="PATH ... [KEY=VALUE ...]")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="FILE.json", help="Where to write it.")] = _OUT,
    grow: Annotated[
        str, typer.Option(metavar="FILE.json", help="Add to this schema, and move nothing in it.")
    ] = "",
    classes: Classes = None,
    values: Values = None,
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

    arguments = arguments or []
    paths = [word for word in arguments if "=" not in word or Path(word).exists()]
    keys = parse_assignments(word for word in arguments if word not in paths)
    known = [spelled(field.name) for field in fields(Reading) if field.name != "data_format"]
    if others := keys.keys() - known:
        raise ConfigError(f"A schema has no key {min(others)}. It has {', '.join(known)}.")
    if (classes or values) and not grow:
        raise ConfigError("--class and --value add to a schema. Name it with --grow.")
    if not (paths or grow) or out.suffix.lower() != ".json":
        raise ConfigError("Give the PATH of some data, and an --out that ends in .json.")
    config, schemas = make_config(keys), {}
    if grow:
        check_agrees(config, before := load_schema(grow))
        _write(made := grown_by(before, paths, classes, values, config), out)
        say_gains(before, made)
        return
    for path in paths:
        if path.lower().endswith(".json"):
            schemas[path] = load_schema(path)
            check_agrees(config, schemas[path])
            continue
        schemas[path], warnings = summarise(Path(path).expanduser(), reading_of(config))
        warn(warnings)
    _write(made := load_schema(merge(schemas).text()), out)
    features = f"{len(made.columns)} columns" if made.columns else f"shape {made.shape}"
    labels = f"the classes {made.classes!s:.200}" if made.classes else "a regression"
    print(f"Made {out} from {made.rows:,} training samples: {features}, and {labels}.")


def grown_by(
    schema: "Schema",
    paths: list[str],
    classes: list[str] | None,
    values: list[str] | None,
    config: "Config",
) -> "Schema":
    """Return a schema with what is named, and with all that some data or other schemas hold."""
    from bridge_flower.data.files.aligned import reading_by
    from bridge_flower.data.files.summaries import additions_in, summarise
    from bridge_flower.data.growth import grown
    from bridge_flower.data.schema import CLASS, load_schema
    from bridge_flower.runtime.planning.data import reading_of

    additions = [(CLASS, name) for name in classes or []]
    for given in values or []:
        column, equals, value = given.partition("=")
        if not (column and equals):
            raise ConfigError(f"--value {given!r:.60} must be COLUMN=TEXT.")
        additions.append((column, value))
    texts = [c.name for c in schema.texts] + [schema.label] * (not schema.numeric_labels)
    how = replace(
        reading_by(schema, reading_of(config)),
        categorical=texts,
        problem=schema.problem,
        standardise=schema.standardise,
    )
    for path in paths:
        is_schema = path.lower().endswith(".json")
        other = load_schema(path) if is_schema else summarise(Path(path).expanduser(), how)[0]
        additions += additions_in(schema, path, other)
    if (larger := grown(schema, additions)) is schema:
        raise ConfigError(
            "There is nothing new to add. Give --class, --value, or the PATH of a device's data "
            "or schema that has a class or a value which the schema lacks."
        )
    return larger


def say_gains(before: "Schema", after: "Schema") -> None:
    from bridge_flower.data.growth import described

    for addition in after.added[len(before.added) :]:
        print(f"The schema gains {described([addition])}.")


def _write(schema: "Schema", out: Path) -> None:
    """A schema is part of a run's identity, so one that is in use must not be replaced."""
    failure = os_errors(f"Cannot write {out}", "Set another --out.")
    with failure, out.expanduser().open("x", encoding="utf-8") as file:
        file.write(schema.text(indent=2) + "\n")
