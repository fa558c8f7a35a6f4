"""What every layer shares: vectors, the clock, the user-facing errors and the random streams."""

import importlib.util
import json
import pkgutil
import re
import sys
import sysconfig
import tomllib
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
Packet = NDArray[Any] | bytes | None
"""What crosses an edge: an array of any shape and type, undecodable bytes, or nothing."""
State = dict[str, Vector]
"""A node's memory. `state["w"]` is its parameters. Its arrays are replaced, never written to."""

AUTO = "auto"
MAX_TOML_BYTES = 1_000_000
MAX_DEPTH = 32
"""How deep the tables and lists of a TOML or JSON document may be nested."""

_TOO_DEEP = f"its keys or lists are nested over {MAX_DEPTH} deep"
_TOML_TEXT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?|#[^\n]*'
    r"|'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?",
    re.DOTALL,
)
"""A string or a comment."""
_LONG_KEY = re.compile(rf"(?:\.[\w \t-]*+){{{MAX_DEPTH}}}")
_NOT_THE_USERS = (
    *map(sysconfig.get_path, ["stdlib", "purelib", "platlib"]),
    str(Path(__file__).parents[1]),
    "<frozen",
)

NOT_ON_DEVICES = {
    "dp_accounting": "'dp-accounting==0.6.*'",
    "duckdb": "duckdb",
    "matplotlib": "matplotlib",
    "PIL": "pillow",
    "ray": "'flwr[simulation]'",
    "scikit-learn": "scikit-learn",
    "scipy": "scipy",
    "sklearn": "scikit-learn",
    "torch": "torch",
    "torchvision": "torchvision",
}
"""What the device install lacks, and what to ask pip for."""


@dataclass(frozen=True, slots=True, order=True)
class Clock:
    """A round, and an exchange within it. Both are counted from 0."""

    round: int = 0
    exchange: int = 0


@dataclass(frozen=True)
class Participants:
    """Who takes part in one exchange. None stands for everyone."""

    steppers: Collection[int] | None = None
    """The nodes that receive and step. The others stay as they are."""
    senders: Collection[int] | None = None
    """The nodes that are listened to."""

    def __contains__(self, node: int) -> bool:
        return any(nodes is None or node in nodes for nodes in (self.steppers, self.senders))


class ConfigError(ValueError):
    """A run cannot be set up as asked. The message is one line, and says what to change."""


class AppError(ConfigError):
    """The user's app has raised. The first line says where, and its traceback follows."""


class ListenError(ConfigError):
    """A port cannot be opened. That may pass, as when a VPN's address is not yet up."""


class UnreadableError(ConfigError):
    """A peer's data, which was good, cannot be read at a restart. That may pass too."""


class StorageError(OSError):
    """A run has ended without all its results on the disk. The message says which are missing."""


class Purpose(IntEnum):
    """What a random stream is for. The numbers are part of every seeded result."""

    GRAPH = 0
    FAULTS = 1
    PARTITION = 2
    INITIAL_MODEL = 3
    BATCH = 4
    ATTACK = 5
    TEST_SAMPLE = 6
    ALGORITHM = 7
    EDGES = 8
    DELIVERY = 9
    LINKS = 10
    MODULE = 11
    TRUSTED = 12
    CLIENTS = 13
    PRIVACY = 14
    TRIGGER = 20


def stream(
    seed: int, purpose: Purpose, node: int = 0, round: int = 0, exchange: int = 0
) -> np.random.Generator:
    """Return a generator that depends on its arguments alone, wherever the node is placed."""
    return np.random.default_rng(np.array([seed, purpose, node, round, exchange], np.uint32))


def spelled(name: str) -> str:
    """Return the one spelling of a key or a name: lower case, with hyphens."""
    return name.strip().lower().replace("_", "-")


def require(module: str, what: str) -> None:
    """Refuse `what` if a module of `NOT_ON_DEVICES` is not installed. It is not imported."""
    if not importlib.util.find_spec(module):
        raise _not_installed(module, what)


def refuse_if_not_installed(error: Exception, what: str) -> None:
    """Say what to install, if that is why `what` raised this error."""
    if isinstance(error, ModuleNotFoundError) and error.name in NOT_ON_DEVICES:
        raise _not_installed(error.name, what) from error


def _not_installed(module: str, what: str) -> ConfigError:
    smaller = " (docs/devices.md says how to do without CUDA)" * module.startswith("torch")
    return ConfigError(
        f"{what} needs {module}, which is not installed. "
        f"Run: pip install {NOT_ON_DEVICES[module]}{smaller}"
    )


def load_users(what: str, name: str) -> Any:
    """Return what `module:name` names, from an installed module or one in the working directory.

    The module may also be given as a path, as in `code/model.py:name`.
    """
    module, _, attribute = name.rpartition(":")
    file = Path(module).absolute() if module.endswith(".py") else None
    if (here := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(here)  # as for `python`, though last
    try:
        return getattr(_imported(file), attribute) if file else pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the user's code, which may raise anything
        refuse_if_not_installed(error, f"The {what} {name!r}")
        raise ConfigError(
            f"Cannot load {what} {name!r} ({type(error).__name__}: {error}). "
            "Name it as module:name, with the module in this folder or installed."
        ) from error


def _imported(file: Path) -> Any:
    # Under a name of its own, since two projects may each have a model.py.
    name = f"{file.stem}_{hash((file, file.stat().st_mtime_ns)) % 2**64:x}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, file)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def users_code(what: str, is_app: bool = False) -> Iterator[None]:
    """Turn whatever the user's code raises into one line, which says where.

    An app's error is an `AppError`. It begins with `what` as it is, and its traceback follows.
    """
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        refuse_if_not_installed(error, "The app" if is_app else what)
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        reason = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
        if not is_app:
            place = f" at {Path(theirs[-1].filename).name}:{theirs[-1].lineno}" if theirs else ""
            raise ConfigError(f"{what} failed{place} ({reason}).") from error
        lines = [f"{what} ({reason}).\n", "Traceback (most recent call last):\n"]
        lines += traceback.format_list([f for f in frames if f in theirs or f is frames[-1]])
        raise AppError("".join(lines + traceback.format_exception_only(error)).rstrip()) from error


@contextmanager
def os_errors(failure: str, mend: str = "") -> Iterator[None]:
    """Turn an `OSError` into one line: what failed, the system's reason, and what to change."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{failure} ({error.strerror}). {mend}".strip()) from None


def read_toml(path: Path) -> dict[str, Any]:
    mend = "Give a TOML file, or keys as KEY=VALUE."
    with os_errors(f"Cannot read {path}", mend), path.expanduser().open("rb") as file:
        data = file.read(MAX_TOML_BYTES + 1)
    if len(data) > MAX_TOML_BYTES:
        raise ConfigError(f"{path} is over {MAX_TOML_BYTES:,} bytes, too large for a config.")
    try:
        text = data.decode("utf-8-sig")
        # tomllib takes memory in the square of a dotted key's length.
        if _LONG_KEY.search(_TOML_TEXT.sub("", text)):
            raise ValueError(_TOO_DEEP)
        document: dict[str, Any] = _parsed(tomllib.loads, text)
        return document
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise ConfigError(
            f'{path} is not valid TOML: {error}. Write lines such as b = 2 and attack = "alie".'
        ) from None


def parse_json(text: str | bytes) -> Any:
    """As `json.loads`, but a document that is nested too deep is a ValueError too."""
    return _parsed(json.loads, text)


def _parsed(parse: Callable[[Any], Any], text: str | bytes) -> Any:
    """Refuse what could not be printed or copied later, since those recurse."""
    try:
        level = [document := parse(text)]
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    for _ in range(MAX_DEPTH + 1):
        if any(isinstance(value, int) and value.bit_length() > 1024 for value in level):
            raise ValueError("it has a number of hundreds of digits")
        nested = [value for value in level if isinstance(value, dict | list)]
        if not nested:
            return document
        level = [each for v in nested for each in (v.values() if isinstance(v, dict) else v)]
    raise ValueError(_TOO_DEEP)


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the mend for a word that is not known: the nearest one, or all of them."""
    known = list(known)
    near = [name for name in known if word and word in name] or get_close_matches(word, known, 1)
    return f"Did you mean {near[0]}?" if len(near) == 1 else f"Choose from {', '.join(known)}."
