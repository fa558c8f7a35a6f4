"""A sweep's file, and the sets of keys that it stands for."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from bridge_flower.common import ConfigError, read_toml, spelled, suggest
from bridge_flower.runtime.config.keys import FIELDS, normalised
from bridge_flower.runtime.config.reading import changed_keys, declared_keys, parse_assignments
from bridge_flower.runtime.config.values import absolute
from bridge_flower.runtime.migrations.keys import (
    FORMAT,
    FORMER_DEFAULTS,
    former_defaults,
    has_former_defaults,
    refuse_later,
    true_names,
    with_successors,
)
from bridge_flower.tasks.app.project import APP_FILE, THE_APPS_OWN

MAX_CELLS = 10_000

_TABLES = ("grid", "cases", "quick")
_SETTINGS = ("title", "baselines", "base")
_TAKES_A_LIST = {"attack", "attack-scale", "attack-start", "attack-stop", "byzantine", "ignore"}
_MAY_HOLD_COMMAS = _TAKES_A_LIST | {
    *("options", "data-dir", "topology", "dataset", "task", "label", "title", "base"),
    *("app", "app-config", "node-config"),
}
_FOR_AN_APP = {"data-dir", *map(spelled, THE_APPS_OWN)}

Axes = dict[str, list[Any]]


@dataclass(frozen=True)
class Grid:
    title: str
    baselines: bool
    cases: list[Axes]
    """Each with all that it takes from the rest of the file."""
    format: int | None = None
    """That which the file states, if any."""

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for case in self.cases:
            yield from map(_handed_to_the_app, map(_following_others, _crossed(case)))

    def continuing(self, runs: Iterable[Path]) -> Self:
        """Return the grid for a folder with these runs: its keys mean what they did in them."""
        if not (runs := list(runs)):
            return self
        sweep = f"The sweep in {runs[0].parents[1]}"
        cases = [with_successors(case, sweep) for case in self.cases]
        if not self.format and any(map(has_former_defaults, runs)):
            cases = _with_former_defaults(cases, f"{sweep} was begun by an earlier release")
        return replace(self, cases=cases)


def read_grid(path: Path, assignments: Sequence[str] = (), quick: bool = False) -> Grid:
    is_app = path.is_dir() or path.name == APP_FILE
    top = {"base": str(path)} if is_app else normalised(read_toml(path))
    if not (top or assignments):
        raise ConfigError(f"{path} gives no keys. Write a line [grid], then such as b = [1, 2].")
    version = _checked_format(top.pop("format"), path) if "format" in top else None
    grid, shortened = (_table(top.pop(name, {}), f"[{name}]") for name in ("grid", "quick"))
    cases = top.pop("cases", None) or top.pop("case", None) or [{}]
    if not isinstance(cases, list):
        raise ConfigError("Start each case with a line [[cases]], in double brackets.")
    if quick and not shortened:
        raise ConfigError(f"--quick needs a [quick] table in {path}, with keys such as rounds = 5.")
    _refuse_ambiguous(top)

    under, over, typed = [top, grid], [shortened] * quick, _command_line(assignments)
    settings = {key: t.pop(key) for t in [*under, *over, typed] for key in _SETTINGS if key in t}
    _axes({key: value for key, value in shortened.items() if key not in _SETTINGS})
    title, baselines = settings.get("title") or stem_of(path), settings.get("baselines", True)
    if not isinstance(baselines, bool):
        raise ConfigError(f"baselines={baselines!r:.40} is not valid. It must be true or false.")

    if twice := _axes(top).keys() & _axes(grid).keys():
        raise ConfigError(f"{min(twice)} is given at the top and under [grid]. Remove one of them.")
    first, last = _base(settings.get("base")), _axes(typed)
    own = [_merged([*under, _table(case, "[[cases]]"), *over]) for case in cases]
    whole = [first | (true_names(axes) if version == 1 else axes) | last for axes in own]
    if version and version < FORMAT:
        whole = _with_former_defaults(whole, f"{path} has format {version}")
    _check_size(sum(math.prod(map(len, case.values())) for case in whole))
    return Grid(str(title), baselines, whole, version)


def stem_of(path: Path) -> str:
    whole = Path(absolute(str(path)))
    return whole.parent.name if whole.name == APP_FILE else whole.stem


def _base(path: object) -> Axes:
    """Return the keys of a run's config or of an app. A list there is one value, as in a run."""
    if path is None:
        return {}
    if not isinstance(path, str):
        raise ConfigError(f"base={path!r:.40} is not valid. Give one config file or app folder.")
    stored = normalised(declared_keys(Path(path)))
    # Left out, these would be the app's own rounds, or the defaults of the sweep's format.
    kept = {*FORMER_DEFAULTS, *["rounds"] * bool(stored.get("app"))}
    keys = changed_keys(stored) | {key: value for key, value in stored.items() if key in kept}
    return {key: [value] for key, value in keys.items()}


def _crossed(axes: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*axes.values()):
        yield dict(zip(axes, values, strict=True))


def _following_others(keys: dict[str, Any]) -> dict[str, Any]:
    """Give each key whose value is "$KEY" the cell's value of that key."""
    named = {f"${key}": value for key, value in keys.items()}
    return {key: named.get(v, v) if isinstance(v, str) else v for key, v in keys.items()}


def _handed_to_the_app(keys: dict[str, Any]) -> dict[str, Any]:
    """Put each key that an app's run config names as "$KEY" there, in place of the cell's own.

    Where the sweep does not set the key, the app keeps its default.
    """
    if not isinstance(given := keys.get("app-config"), dict):
        return keys
    rest, config = dict(keys), dict(given)
    for name, value in given.items():
        if isinstance(value, str) and (key := value[1:]) in _FOR_AN_APP and value[0] == "$":
            del config[name]
            if key in keys:
                config[name] = absolute(str(keys[key])) if key == "data-dir" else keys[key]
                rest.pop(key, None)
    return rest | {"app-config": config}


def _with_former_defaults(cases: list[Axes], reason: str) -> list[Axes]:
    return [case | _axes(former_defaults(case, reason)) for case in cases]


def _checked_format(version: object, path: Path) -> int:
    if isinstance(version, str) and version.strip().isdecimal() and len(version) < 10:
        version = int(version)
    if type(version) is not int or version < 1:
        raise ConfigError(f"format={version!r:.40} is not valid. Write format = {FORMAT}.")
    refuse_later(path, version)
    return version


def _check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        count = f"{cells:,}" if cells < 10**15 else "far too many"
        raise ConfigError(
            f"The grid has {count} cells, and a sweep takes up to {MAX_CELLS:,}. "
            "Shorten a list, or split the file."
        )


def _table(value: object, header: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"Write {header} on a line of its own, and its keys below it.")
    return normalised(value)


def _refuse_ambiguous(top: Mapping[str, Any]) -> None:
    for key in sorted(_TAKES_A_LIST):
        if isinstance(values := top.get(key), list) and (len(values) > 1 or key == "byzantine"):
            together = ",".join(map(str, values))
            together = f"[{together}]" if key == "byzantine" else together  # or one is a count
            raise ConfigError(
                f"A list for {key} at the top can mean two things. Put it under [grid] for a run "
                f'of each, or write {key} = "{together:.60}" for all in one run.'
            )


def _command_line(assignments: Iterable[str]) -> dict[str, Any]:
    """Read KEY=VALUE as `run` does. Where commas mean nothing there, they make an axis."""
    keys = parse_assignments(assignments)
    for key, text in keys.items():
        if key not in _MAY_HOLD_COMMAS and isinstance(text, str) and {",", "["} & set(text):
            items = filter(None, map(str.strip, text.strip("[] ").split(",")))
            keys[key] = [parse_assignments([f"{key}={item}"])[key] for item in items]
    return keys


def _merged(tables: Iterable[Mapping[str, Any]]) -> Axes:
    return {key: values for table in tables for key, values in _axes(table).items()}


def _axes(table: Mapping[str, Any]) -> Axes:
    axes: Axes = {}
    for name, given in table.items():
        key = _key(name)
        if key in axes:
            raise ConfigError(f"{key} is given twice, once in the plural. Remove one of them.")
        if name == "seeds" and isinstance(given, int):
            raise ConfigError(
                f"seeds = {given} could be a count or a seed. List them, as seeds = [0, 1, 2]."
            )
        if key in ("options", "app-config") and isinstance(given, dict):
            options = {option: _listed(value) for option, value in given.items()}
            _check_size(math.prod(map(len, options.values())))
            given = list(_crossed(options))
        axes[key] = _listed(given)
        if not axes[key]:
            raise ConfigError(f"{name} is an empty list, which leaves no cells. Give it a value.")
    return axes


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _key(name: str) -> str:
    if name in ("format", *_SETTINGS, *_TABLES):
        raise ConfigError(f"{name} belongs at the top of the file, outside the tables. Move it.")
    for key in (name, name.removesuffix("s"), f"{name.removesuffix('ies')}y"):
        if key in FIELDS:
            return key
    known = [*_TABLES, *_SETTINGS, *FIELDS]
    raise ConfigError(f"There is no key {name!r:.60}. {suggest(name, known)}")
