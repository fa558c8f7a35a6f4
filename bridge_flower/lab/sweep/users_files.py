"""The user's own code and data that some keys name. A result is stale once they change."""

import hashlib
import importlib.util
import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from bridge_flower.common import ConfigError
from bridge_flower.runtime.config.values import app_config_in
from bridge_flower.tasks.app.project import Project


def users_names(key_sets: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Return each `module:name` or `file.py:name` among some keys, with its key."""
    found: dict[str, str] = {}
    for keys in key_sets:
        for key in ("algorithm", "attack", "task", "partition"):
            value = keys.get(key, "")
            names = re.split("[,+]", value) if key in ("algorithm", "attack") else [value]
            found |= {name: key for name in names if ":" in name}
    return found


def fingerprints(keys: Mapping[str, Any]) -> list[str]:
    """Digest the files and each module that the keys name. They must have been loaded."""
    modules = (name.rpartition(":")[0] for name in users_names([keys]))
    paths = [Path(name if name.endswith(".py") else _origin(name)) for name in modules]
    paths += filter(Path.is_absolute, (Path(keys.get(k, "")) for k in ("dataset", "init-model")))
    return list(map(_digest, paths))


def app_digest(folder: str, app_config: str) -> str:
    """Digest a Flower app's code and run config, without importing it."""
    try:
        return Project.read(Path(folder), app_config_in(app_config)).digest()
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename} ({error.strerror}).") from None


def _origin(module: str) -> str:
    spec = importlib.util.find_spec(module)
    return (spec and spec.origin) or module


@cache
def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
            if not file.name.startswith("."):  # a file manager's own notes
                digest.update(bytes(file.relative_to(path)))
                with file.open("rb") as opened:
                    digest.update(hashlib.file_digest(opened, "sha256").digest())
    except OSError:
        return ""  # whoever loads it will say why
    return digest.hexdigest()
