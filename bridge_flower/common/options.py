"""The options of rules and algorithms: dataclass fields that carry their meaning and range."""

import math
from dataclasses import MISSING, Field, field, fields, is_dataclass
from numbers import Integral, Real
from typing import Any, TypeVar

Value = TypeVar("Value", bool, int, float)


def option(default: Value, meaning: str, least: float = 0, most: float = math.inf) -> Value:
    return field(default=default, metadata={"meaning": meaning, "range": (least, most)})


def options_of(kind: object) -> list[Field[Any]]:
    """Return the fields that a config may set: all but `b` that have a plain default."""
    return [
        entry
        for entry in (fields(kind) if is_dataclass(kind) else ())
        if entry.init and entry.name != "b" and entry.default is not MISSING
        if isinstance(entry.default, bool | int | float | str)
    ]


def check_options(holder: object) -> None:
    """Raise `ValueError` for an option of the wrong kind, or out of its range."""
    for entry in options_of(holder):
        if "range" not in entry.metadata:
            continue
        value, (least, most) = getattr(holder, entry.name), entry.metadata["range"]
        if isinstance(entry.default, bool):
            fits, wanted = isinstance(value, bool), "true or false"
        else:
            whole = isinstance(entry.default, int)
            fits = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
            fits = fits and least <= value <= most and value < math.inf
            wanted = f"a {'whole ' * whole}number from {least:g} "
            wanted += "up" if most == math.inf else f"to {most:g}"
        if not fits:
            raise ValueError(f"{entry.name} must be {wanted}; got {value!r:.40}")
