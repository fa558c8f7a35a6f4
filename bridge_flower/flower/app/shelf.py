"""What a simulation keeps in Ray's object store, under a name that all its processes know.

Flower copies a message and a context several times on their way. The store holds one copy on each
machine that needs it, and a process reads arrays there in place.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any


class _Shelf:
    """An actor. It holds references, each in a list so that Ray does not put its value there."""

    def __init__(self) -> None:
        self._held: dict[str, list[Any]] = {}

    def keep(self, name: str, reference: list[Any]) -> None:
        self._held[name] = reference

    def find(self, name: str, make: Callable[[], object] | None) -> list[Any]:
        if make and name not in self._held:
            self._held[name] = [sys.modules["ray"].put(make())]
        return self._held[name]


def is_there() -> bool:
    ray: Any = sys.modules.get("ray")
    return bool(ray and ray.is_initialized())


def keep(name: str, value: object) -> None:
    """Store a value, in the place of any that had the name."""
    ray: Any = sys.modules["ray"]
    ray.get(_shelf().keep.remote(name, [ray.put(value)]))


def find(name: str, make: Callable[[], object] | None = None) -> Any:
    """Return a value, whose arrays are read-only. Of many that ask, one has it made."""
    ray: Any = sys.modules["ray"]
    [reference] = ray.get(_shelf().find.remote(name, make))
    return ray.get(reference)


@cache
def _shelf() -> Any:
    """The name holds within one run's Ray job, and the actor lasts as long as a handle to it."""
    ray: Any = sys.modules["ray"]
    return ray.remote(_Shelf).options(name="shelf", get_if_exists=True, num_cpus=0).remote()
