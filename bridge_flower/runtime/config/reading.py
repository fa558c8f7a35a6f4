"""Keys as people write them: in a TOML file, in a Flower app, or as KEY=VALUE on a command line."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bridge_flower.common import ConfigError, read_toml, spelled
from bridge_flower.runtime.config.keys import DEFAULTS, FIELDS, Config, make_config, normalised
from bridge_flower.runtime.migrations.keys import upgraded, with_former_defaults, with_successors
from bridge_flower.tasks.app.project import APP_FILE
from bridge_flower.topology.files import SUFFIX

BUNDLED_SERVER_APP = "bridge_flower.flower.app.server_app:app"
GRAPH = f"graph{SUFFIX}"
"""The file in a run's folder that holds the user's own graph."""


def read_keys(path: Path) -> dict[str, Any]:
    """Read a config, or the keys of a Flower app: from its folder, or its `pyproject.toml`."""
    if app := _app_file(path):
        return changed_keys(_app_keys(app))
    keys = upgraded(read_toml(path))
    # A run's folder holds its own graph, and may have been moved since.
    if Path(str(keys.get("topology"))).name == GRAPH and path.with_name("summary.json").exists():
        keys["topology"] = str(path.with_name(GRAPH))
    return keys


def stored_keys(run: Path) -> dict[str, Any]:
    """Return the keys with which the run in a folder can go on."""
    return with_successors(read_keys(run / "config.toml"))


def declared_keys(path: Path) -> dict[str, Any]:
    """As `read_keys`, but in today's format, and with the keys that an app leaves at defaults."""
    return _app_keys(app) if (app := _app_file(path)) else with_former_defaults(read_keys(path))


def changed_keys(declared: Mapping[str, Any]) -> dict[str, Any]:
    """Flower has every key declared. Those left at their defaults were not asked for."""
    usual = {key: repr(value) for key, value in DEFAULTS.keys().items()}
    return {key: value for key, value in declared.items() if repr(value) != usual.get(key)}


def _app_file(path: Path) -> Path | None:
    inside = path.expanduser() / APP_FILE
    return inside if inside.is_file() else path if path.name == APP_FILE else None


def _app_keys(path: Path) -> dict[str, Any]:
    """Return an app's keys. As under Flower, its task is found in its own folder.

    An app with components of its own is not configured by our keys. It is itself the task.
    """
    document = read_toml(path)
    try:
        components = document["tool"]["flwr"]["app"].get("components", {})
        if components.get("serverapp", BUNDLED_SERVER_APP) != BUNDLED_SERVER_APP:
            return {"app": str(path.parent)}
        keys = with_former_defaults(upgraded(document["tool"]["flwr"]["app"]["config"]))
    except (KeyError, TypeError, AttributeError):
        raise ConfigError(f"{path} has no [tool.flwr.app.config], so it is no app.") from None
    module, _, name = str(keys.get("task", "")).partition(":")
    if (file := path.expanduser().parent / f"{module.removesuffix('.py')}.py").is_file():
        keys["task"] = f"{file}:{name}"
    return keys


def config_of(*sources: Mapping[str, Any]) -> Config:
    """As `make_config`, but under the stored keys of the run that `resume` names, if any."""
    # The other keys may be valid only together with the stored ones.
    given = {key: value for source in sources for key, value in normalised(source).items()}
    config = make_config({key: given[key] for key in ("resume", "out") if key in given})
    if not config.resume:
        return make_config(*sources)
    if not Path(config.resume, "config.toml").is_file():
        raise ConfigError(f"{config.resume} holds no run to resume: it has no config.toml.")
    if config.out not in ("", config.resume):
        raise ConfigError("A resumed run goes on in its own folder. Leave out `out`.")
    return make_config(stored_keys(Path(config.resume)), *sources, {"out": config.resume})


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read KEY=VALUE arguments. Text needs no quotes, and a later value of a key wins."""
    keys = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise ConfigError(
                f"{assignment!r} is not KEY=VALUE. Put a config file first, and no space around =."
            )
        keys[spelled(key)] = _value(spelled(key), text)
    return keys


def _value(key: str, text: str) -> object:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":  # as `flwr run -c` wants it
        return text[1:-1]
    if key in FIELDS and FIELDS[key].annotation is str:
        return text
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)
