"""What a strategy remembers in its attributes, as data that a checkpoint can hold."""

import hashlib
import json
import logging
import pickle
import random
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid
from numpy.typing import NDArray

from bridge_flower.common import ConfigError
from bridge_flower.server.strategies import is_strategy, members
from bridge_flower.tasks.app.packing import pack, unpack

Attributes = dict[str, NDArray[Any]]

_INNER = "state of "
"""Begins the name under which an object's own state is saved. It is restored in place."""

logger = logging.getLogger(__name__)


def save_attributes(strategy: object) -> Attributes:
    """Return the plain data, and the states of torch's objects and of random generators."""
    saved = {}
    for name, value in vars(strategy).items():
        with suppress(TypeError, OverflowError, ValueError):
            inner = _inner_state(value)
            saved[name if inner is None else _INNER + name] = pack(
                value if inner is None else inner
            )
    return saved


def load_attributes(strategy: object, saved: Mapping[str, NDArray[Any]]) -> None:
    """What has not changed is left alone, since it may share its memory with another object."""
    live = save_attributes(strategy)
    for name in live.keys() - saved.keys():
        if not name.startswith(_INNER) and _INNER + name not in saved:
            delattr(strategy, name)
    for name, data in saved.items():
        if name in live and np.array_equal(live[name], data):
            continue
        if not name.startswith(_INNER):
            vars(strategy)[name] = unpack(data)
        elif name in live:
            _set_inner_state(vars(strategy)[name.removeprefix(_INNER)], unpack(data))
        else:
            raise ConfigError(
                f"The {name} cannot be restored, since a new {type(strategy).__name__} lacks that "
                "object. Make it in the strategy's constructor."
            )


def completed(strategy: object, saved: Attributes) -> Attributes:
    """Earlier releases saved only plain data, so all else stays as the strategy was made."""
    live = save_attributes(strategy)
    lacking = sorted(name.removeprefix(_INNER) for name in live.keys() - saved.keys())
    if afresh := [name for name in lacking if not isinstance(vars(strategy)[name], PurePath)]:
        logger.warning(
            "The checkpoint is of an earlier release, and lacks %s's %s, which start afresh.",
            *(type(strategy).__name__, ", ".join(afresh)),
        )
    return live | saved


def unsaved_digests(strategy: object) -> dict[str, bytes]:
    """Return, for each attribute that is not saved, bytes that change when it does."""
    saved = {name.removeprefix(_INNER) for name in save_attributes(strategy)}
    return {
        name: _digest(value)
        for name, value in vars(strategy).items()
        if name not in saved and not any(map(_is_flowers, members(value)))
    }


def _is_flowers(value: object) -> bool:
    """A strategy is saved by itself, and the others stand for the clients."""
    return is_strategy(value) or isinstance(value, Grid | ClientManager | ClientProxy)


def _digest(value: object) -> bytes:
    """The pickle goes straight into a hash, and is never read."""
    digest = hashlib.sha256()
    try:
        pickle.dump(value, SimpleNamespace(write=digest.update))
    except Exception:  # it holds a file or a lock, as what writes logs does
        return b""
    return digest.digest()


def _inner_state(value: Any) -> Any:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate()
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, np.random.Generator):  # as text, for its integers of 128 bits
        return json.dumps(value.bit_generator.state)
    if hasattr(type(value), "load_state_dict") and not is_strategy(value):
        return value.state_dict()
    return None


def _set_inner_state(value: Any, state: Any) -> None:
    if isinstance(value, random.Random):
        value.setstate(state)
    elif isinstance(value, np.random.RandomState):
        value.set_state(state)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = json.loads(state)
    else:
        value.load_state_dict(state)
