"""The user's own code and data that some keys name. A result is stale once they change."""

import ast
import hashlib
import importlib.util
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from bridge_flower.common import ConfigError
from bridge_flower.data.reading import BY_COLUMN
from bridge_flower.tasks.app.project import Project, app_config_in

_OURS = Path(__file__).parents[2]


def users_names(key_sets: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Return each `module:name` or `file.py:name` among some keys, with its key."""
    found: dict[str, str] = {}
    for keys in key_sets:
        for key in ("algorithm", "attack", "task", "partition", "trigger"):
            value = keys.get(key, "")
            if key == "partition" and value.strip().lower().startswith(BY_COLUMN):
                continue
            if key == "trigger" and keys.get("app") and ".py:" not in value:
                continue  # only a loaded app can import its modules, and its digest covers them
            names = re.split("[,+]", value) if key in ("algorithm", "attack") else [value]
            found |= {name: key for name in names if ":" in name}
    return found


def fingerprints(keys: Mapping[str, Any]) -> list[str]:
    """Digest the files and modules that the keys name, which must have been loaded."""
    modules = (name.rpartition(":")[0] for name in users_names([keys]))
    paths = [Path(name if name.endswith(".py") else _origin(name)) for name in modules]
    paths += sorted({file for path in paths for file in _imports(path)} - {*paths})
    files = (Path(str(keys.get(key, ""))) for key in ("dataset", "init-model", "trusted"))
    paths += filter(Path.is_absolute, files)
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
def _imports(module: Path) -> set[Path]:
    """Return the user's files that a module imports, directly or not.

    They are those beside it, or in the working directory. Installed packages are left out.
    """
    if {"site-packages", "dist-packages"} & {*module.parts} or module.is_relative_to(_OURS):
        return set()
    found, unread = {module}, [module]
    while unread:
        new = set(_imported_by(unread.pop(), [module.parent, Path.cwd()])) - found
        found |= new
        unread += new
    return found


def _imported_by(file: Path, roots: list[Path]) -> Iterator[Path]:
    with suppress(OSError, SyntaxError, ValueError, IndexError):  # whoever loads it will say why
        for node in ast.walk(ast.parse(file.read_bytes())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            level, package = getattr(node, "level", 0), getattr(node, "module", "") or ""
            for root, alias in product([file.parents[level - 1]] if level else roots, node.names):
                for part in f"{package}.{alias.name}".strip(".").split("."):
                    root /= part
                    for path in (root.with_suffix(".py"), root / "__init__.py"):
                        if path.is_file() and not path.is_relative_to(_OURS):
                            yield path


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
