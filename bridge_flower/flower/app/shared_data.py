"""The user's data, read once for all the hosts of a simulation.

It lies in Ray's object store, of which each machine has one, and the hosts read it in place. The
named data sets need none of this: they are mapped from the cache.
"""

import hashlib
import sys
from typing import Any

from bridge_flower.runtime.config import Config
from bridge_flower.runtime.learning import load_data
from bridge_flower.tasks.samples import Dataset

_readers: list[Any] = []
"""Ray ends an actor, and drops what it stored, when the last handle to it goes."""


class _Reader:
    def __init__(self) -> None:
        self._stored: Any = None

    def read(self, config: Config) -> list[Any]:
        import ray

        self._stored = self._stored or ray.put(load_data(config))
        return [self._stored]  # in a list, since Ray would replace a bare one with its value


def shared_data(config: Config) -> Dataset | None:
    """Return the user's data. With None, a plan loads it in the usual way."""
    ray: Any = sys.modules.get("ray")
    if config.builtin_task or not (ray and ray.is_initialized()):
        return None
    name = hashlib.sha256(repr(config).encode()).hexdigest()
    options = {"name": name, "get_if_exists": True, "num_cpus": 0}
    _readers.append(ray.remote(_Reader).options(**options).remote())
    [stored] = ray.get(_readers[-1].read.remote(config))
    data: Dataset = ray.get(stored)
    return data
