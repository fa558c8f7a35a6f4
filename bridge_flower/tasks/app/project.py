"""The folder of a Flower app: its `pyproject.toml`, its run config, and its code."""

import hashlib
import importlib
import os
import pkgutil
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from bridge_flower.algorithms.optimiser import OPTIMISER_KEYS
from bridge_flower.common import ConfigError, read_toml, spelled, suggest

APP_FILE = "pyproject.toml"
MAX_SOURCE_FILES = 10_000
THE_APPS_OWN = [
    *("task", "model", "device", "dataset", "label", "ignore", "standardise", "image_size"),
    *("data_schema", "categorical", "header", "missing", "missing_values", "as_is"),
    *("problem", "test_share", "classes", "partition", "local_samples", "dirichlet_alpha"),
    *("batch_size", "learning_rate", "schedule", "decay_rounds", "weight_decay", "eval_samples"),
    *sorted(OPTIMISER_KEYS),
]
"""The keys of a run that an app decides for itself."""

_loaded: dict[Path, set[str]] = {}
"""The folder of each app that this process has imported, and the names of its top modules."""


@dataclass(frozen=True)
class Project:
    folder: Path
    name: str
    server_app: str
    client_app: str
    """Each is `module:attribute`."""
    run_config: dict[str, Any]

    @classmethod
    def read(cls, folder: Path, overrides: Mapping[str, str]) -> Self:
        """Nothing is imported yet. Each override is text, which is read as its key's type."""
        if not (folder / APP_FILE).is_file():
            raise ConfigError(f"{folder} has no {APP_FILE}. Give the folder of a Flower app.")
        document = read_toml(folder / APP_FILE)
        try:
            app = document["tool"]["flwr"]["app"]
            server, client = (str(app["components"][key]) for key in ("serverapp", "clientapp"))
            config = dict(_flattened(app.get("config", {})))
            name = str(document.get("project", {}).get("name", folder.name))
        except (AttributeError, KeyError, TypeError):
            raise ConfigError(
                f"{folder / APP_FILE} names no serverapp and clientapp under "
                "[tool.flwr.app.components], so it is not a Flower app."
            ) from None
        return cls(folder, name, server, client, config | _typed(overrides, config))

    def sources(self) -> list[Path]:
        """Return the app's Python files, without those of a virtual environment in its folder."""
        found = []
        for parent, folders, files in os.walk(self.folder):
            folders[:] = sorted(
                name
                for name in folders
                if name.isidentifier() and not Path(parent, name, "pyvenv.cfg").exists()
            )
            found += [Path(parent, name) for name in sorted(files) if name.endswith(".py")]
            if len(found) > MAX_SOURCE_FILES:
                raise ConfigError(f"{self.folder} has over {MAX_SOURCE_FILES:,} Python files.")
        return found

    def digest(self) -> str:
        """Return a text that changes with the app's code or its run config."""
        digest = hashlib.sha256(repr([self.server_app, self.client_app, self.run_config]).encode())
        for file in self.sources():
            digest.update(bytes(file.relative_to(self.folder)))
            digest.update(hashlib.sha256(file.read_bytes()).digest())
        return digest.hexdigest()[:16]

    def uses_torch(self) -> bool:
        return any(b"torch" in file.read_bytes() for file in self.sources())

    def load(self) -> tuple[Any, Any]:
        """Import the ServerApp and the ClientApp anew.

        An app often keeps its partitioned data in a global, which must not outlive a run, and two
        apps may use the same module names.
        """
        components = self.server_app, self.client_app
        packages = {name.partition(":")[0].split(".")[0] for name in components}
        if "bridge_flower" in packages:
            raise ConfigError(f"{self.folder} is a config of ours. Give it first, without app=.")
        paths = [file.relative_to(self.folder).with_suffix("").parts for file in self.sources()]
        _loaded[self.folder] = {p[1] if p[0] == "src" and p[1:] else p[0] for p in paths}
        tops = packages.union(*_loaded.values())
        for name, module in list(sys.modules.items()):
            if (top := name.partition(".")[0]) not in tops:
                continue
            file = str(getattr(module, "__dict__", {}).get("__file__"))
            if top in packages or any(
                top in names and file.startswith(f"{folder}{os.sep}")
                for folder, names in _loaded.items()
            ):
                del sys.modules[name]
        sys.path[:] = [str(self.folder), *(p for p in sys.path if p != str(self.folder))]
        importlib.invalidate_caches()
        return pkgutil.resolve_name(self.server_app), pkgutil.resolve_name(self.client_app)


def app_config_in(text: str) -> dict[str, str]:
    """The pairs are parted by commas or, as in `flwr run`, by spaces. Quotes protect either."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = f"{lexer.whitespace},;", True, ""
    found = {}
    for item in lexer:
        key, equals, value = item.partition("=")
        if not (key and equals) or key in found:
            raise ValueError(
                "Write each key once, as NAME=VALUE with no space around =. Put quotes around a "
                "value that has a comma or a space."
            )
        found[key] = value
    return found


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """As in Flower, a key in a nested table is named `table.key`."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _typed(overrides: Mapping[str, str], declared: Mapping[str, Any]) -> dict[str, Any]:
    by_spelling, typed = {spelled(key): key for key in declared}, {}
    for given, text in overrides.items():
        if (key := given if given in declared else by_spelling.get(spelled(given))) is None:
            mend = suggest(given, declared) if declared else "It has no run config."
            raise ConfigError(f"app-config sets {given!r:.60}, which the app lacks. {mend}")
        try:
            typed[key] = _read_like(declared[key], text)
        except (KeyError, ValueError):
            raise ConfigError(
                f"In app-config, {key}={text:.60} is not valid. The app's is {declared[key]!r}."
            ) from None
    return typed


def _read_like(default: Any, text: str) -> Any:
    if isinstance(default, bool):
        return {"true": True, "false": False}[text.lower()]
    if isinstance(default, int) and text.lstrip("+-").isdecimal():
        return int(text)
    return text if isinstance(default, str) else float(text)
