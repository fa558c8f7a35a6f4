"""Strategies that wrap other strategies."""

from typing import Any

from flwr.server.strategy import Strategy as OlderStrategy
from flwr.serverapp.strategy import Strategy

_MOST_MEMBERS = 100


def is_strategy(value: object) -> bool:
    return isinstance(value, Strategy | OlderStrategy)


def nested(strategy: object) -> list[Any]:
    """Return a strategy and those that it wraps, from the outermost inwards."""
    found = [strategy]
    # A checkpoint lists them in this order, so those that are held in collections come last.
    for in_collections in (False, True):
        for outer in found:
            for value in vars(outer).values():
                for each in members(value) if in_collections else [value]:
                    if is_strategy(each) and not any(each is known for known in found):
                        found.append(each)
    return found


def members(value: object) -> list[object]:
    """Return what a small collection holds, or else the value itself."""
    if not isinstance(value, list | tuple | dict) or len(value) > _MOST_MEMBERS:
        return [value]
    return list(value.values() if isinstance(value, dict) else value)
