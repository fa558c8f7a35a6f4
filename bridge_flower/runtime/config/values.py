"""The values of keys as people write them, each brought to one form. A bad one is a ValueError.

Flower refuses lists and tables in a run config, so both are kept as text with commas.
"""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import ValidationInfo

from bridge_flower.algorithms.catalogue import ALGORITHMS
from bridge_flower.attacks import ASCENT_IN_LAYER, ATTACKS, PREFIXES
from bridge_flower.attacks.triggers import TRIGGERS
from bridge_flower.common import AUTO as AUTO
from bridge_flower.common import spelled, suggest
from bridge_flower.data.datasets import DATASETS
from bridge_flower.data.partitions import PARTITIONS
from bridge_flower.data.reading import BY_COLUMN
from bridge_flower.data.schema import is_inline
from bridge_flower.data.trusted import OWN, names_a_function, names_a_path
from bridge_flower.tasks.app.node_config import with_whole_paths
from bridge_flower.tasks.app.project import APP_FILE, app_config_in
from bridge_flower.topology.families import FAMILIES

WORST = "worst"
"""The `attack-scale` that asks for a search."""
SERVER = "server"
"""The topology that is a star, and the name of the node at its centre."""
MAX_SCALE = 3e38
UNLIMITED, MAX_ROUNDS = "unlimited", 2**31 - 1
"""A run without an end has the most rounds that a clock can count."""
ONLY_PEERS_ARE_UNLIMITED = (
    "rounds=unlimited is for `bridge-flower peer`: any other run gives its results at its end. "
    "Give a number of rounds."
)

_TRUSTED = f"It must be a number of samples, {OWN}, a path, or for an app module:name."
_OTHER_NAMES = {
    "ubar": "mozi",
    "1/t": "inverse",
    "1/sqrt(t)": "inverse-sqrt",
    "1/√t": "inverse-sqrt",
}


def one_of(names: Iterable[str], value: str) -> str:
    name = spelled(value)
    if (name := _OTHER_NAMES.get(name, name)) not in names:
        raise ValueError(suggest(name, names))
    return name


def absolute(path: str) -> str:
    return path and os.path.abspath(Path(path).expanduser())  # noqa: PTH100  (keeps symlinks)


def auto(value: object) -> object:
    return AUTO if isinstance(value, str) and spelled(value) == AUTO else value


def rounds(value: object) -> object:
    if not isinstance(value, str):
        return value
    if spelled(value) != UNLIMITED:
        raise ValueError(f'It must be a whole number or, for peers, "{UNLIMITED}".')
    return MAX_ROUNDS


def device(value: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name := spelled(value)):
        raise ValueError("Choose cpu, cuda, or one GPU such as cuda:1.")
    return name


def topology(value: str) -> str:
    return absolute(value) if names_a_file(value) else one_of([*FAMILIES, SERVER], value)


def names_a_file(topology: str) -> bool:
    """Say whether it is a path, and not a family's name or a slip in one."""
    if spelled(topology) in FAMILIES:
        return False
    return "." in topology or "/" in topology or os.path.isfile(topology)  # noqa: PTH113


def dataset(value: str) -> str:
    if (
        spelled(value) not in DATASETS
        and value
        and (re.search("[/.]", value) or Path(value).exists())
    ):
        return absolute(value)
    return one_of(DATASETS, value)


def data_schema(value: str) -> str:
    return value if is_inline(value) else absolute(value)


def columns(value: object) -> object:
    """A position may be given as a number."""
    return str(value) if type(value) is int else joined(value)


def cells(value: object) -> object:
    return str(value) if type(value) in (int, float) else joined(value)


def users(value: str) -> str:
    module, _, name = value.strip().rpartition(":")
    if value and not (module and name):
        raise ValueError("Write it as module:name, or as file.py:name.")
    return value and f"{absolute(module) if module.endswith('.py') else module}:{name}"


def trusted(value: object) -> object:
    """Return a number of samples, `own`, an app's function, or else a path."""
    if type(value) is int:
        return value
    if not isinstance(value, str):
        raise ValueError(_TRUSTED)
    if names_a_function(text := value.strip()):
        return users(text)
    if not names_a_path(text):
        return OWN if spelled(text) == OWN else int(text or 0)
    if not (re.search("[/.]", text) or Path(text).exists()):
        raise ValueError(_TRUSTED)
    return absolute(text)


def partition(value: str) -> str:
    kind, _, column = value.partition(":")
    if f"{spelled(kind)}:" == BY_COLUMN:
        if not column.strip():
            raise ValueError(f"Name the column, as in {BY_COLUMN}site.")
        return BY_COLUMN + column.strip()
    return users(value) if ":" in value else one_of(PARTITIONS, value)


def detect(value: object) -> object:
    return {"true": "rank", "false": "off"}.get(str(value).lower(), value)


def algorithm(value: str) -> str:
    return _chain(ALGORITHMS, value)


def attacks(value: str) -> str:
    if spelled(value) == AUTO:
        return AUTO
    layers = (layer[0] for layer in ASCENT_IN_LAYER.finditer(spelled(value)))
    known = dict.fromkeys([*ATTACKS, *PREFIXES, *layers])
    return ",".join(_chain(known, name.strip("'\"")) for name in _items(value) or [""])


def trigger(value: str) -> str:
    return users(value) if ":" in value else one_of([AUTO, *TRIGGERS], value)


def a_class(value: object) -> object:
    return str(value) if isinstance(value, int | np.integer) else auto(value)


def joined(value: object) -> object:
    if isinstance(value, list | tuple | set | frozenset | range | np.ndarray):
        return ",".join(map(str, value))
    return value


def nodes(value: object) -> object:
    return auto(value) if (text := joined(value)) is value else text or 0


def scales(value: object) -> object:
    def scale(text: str) -> float | str:
        if spelled(text) in (AUTO, WORST):
            return spelled(text)
        if not 0 <= float(text) <= MAX_SCALE:
            raise ValueError
        return float(text)

    return _one_or_more(value, scale, "It must be a number from 0 up, auto or worst")


def starts(value: object) -> object:
    def start(text: str) -> int:
        if int(text) < 0:
            raise ValueError
        return int(text)

    return _one_or_more(value, start, "It must be a whole number from 0 up")


def options(value: object) -> object:
    if isinstance(value, Mapping):
        value = ",".join(f"{key}={given}" for key, given in value.items())
    if not isinstance(value, str):
        return value
    return ",".join(f"{key}={text}" for key, text in sorted(options_in(value).items()))


def options_in(text: str) -> dict[str, str]:
    found = {}
    for item in _items(text):
        key, equals, value = item.partition("=")
        if not equals or "=" in value or spelled(key) in found:
            raise ValueError("Write each option once, as NAME=VALUE, with commas between.")
        found[spelled(key)] = value.strip()
    return found


def app(value: str) -> str:
    return absolute(value).removesuffix(f"{os.sep}{APP_FILE}")


def app_config(value: object) -> object:
    if isinstance(value, Mapping):
        pairs = {str(key): str(given) for key, given in value.items()}
    elif isinstance(value, str):
        pairs = app_config_in(value)
    else:
        return value
    return ",".join(f"{shlex.quote(key)}={shlex.quote(pairs[key])}" for key in sorted(pairs))


def node_config(value: object, earlier: ValidationInfo) -> object:
    if isinstance(value, Mapping):
        written = partial(json.dumps, ensure_ascii=False, default=str)
        value = " ".join(f"{key}={written(given)}" for key, given in value.items())
    if not isinstance(value, str):
        return value
    return with_whole_paths(value.strip(), earlier.data.get("app", ""))


def _items(text: str) -> list[str]:
    return [item.strip() for item in re.split("[,;]", text.strip("[] ")) if item.strip()]


def _chain(names: Iterable[str], value: str) -> str:
    parts = value.split("+")
    return "+".join(part.strip() if ":" in part else one_of(names, part) for part in parts)


def _one_or_more(value: object, read: Callable[[str], object], wanted: str) -> object:
    if not isinstance(text := joined(value), str):
        return value
    try:
        first, *others = map(read, _items(text))
    except ValueError:
        raise ValueError(f"{wanted}; or one for each attack, with commas.") from None
    return ",".join(map(str, [first, *others])) if others else first
