"""Flower's strategies, which may wrap other strategies, and their settings."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

from flwr.server.strategy import FedAvg as OlderFedAvg
from flwr.server.strategy import Strategy as OlderStrategy
from flwr.serverapp.strategy import FedAvg, Strategy

from bridge_flower.common import ConfigError
from bridge_flower.defences.base import Defence
from bridge_flower.rules import Rule

_MOST_MEMBERS = 100


def is_strategy(value: object) -> bool:
    return isinstance(value, Strategy | OlderStrategy)


def is_users(definition: Any) -> bool:
    """Say whether a class or a function is the user's own, and not Flower's or ours."""
    return str(getattr(definition, "__module__", "")).partition(".")[0] not in (
        "flwr",
        "bridge_flower",
    )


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


def setting(strategy: object, name: str, default: Any) -> Any:
    """Return one of `FedAvg`'s settings, however deeply the strategy that has it is wrapped."""
    return getattr(_holder(strategy, name), name, default)


def with_setting(strategy: object, name: str, value: Any) -> AbstractContextManager[Any]:
    holder = _holder(strategy, name)
    return nullcontext() if holder is None else patch.object(holder, name, value)


def _holder(strategy: object, name: str) -> Any | None:
    return next((each for each in nested(strategy) if name in vars(each)), None)


def is_fedavgs(method: Callable[..., Any]) -> bool:
    """Say whether a bound method is `FedAvg`'s own, so that no logic is lost without it."""
    usual = [getattr(kind, getattr(method, "__name__", ""), None) for kind in (FedAvg, OlderFedAvg)]
    return getattr(method, "__func__", method) in usual


def is_screened(strategy: object) -> bool:
    """Say whether a strategy is or wraps `Screened` or `ScreenedFedAvg`."""
    return bool(screened_in(strategy))


def screened_in(strategy: object) -> list[Any]:
    return [each for each in nested(strategy) if isinstance(vars(each).get("rule"), Rule | Defence)]


def refuse_trees(strategy: object) -> None:
    for kind in (kind for each in nested(strategy) for kind in type(each).__mro__):
        if kind.__name__.startswith("FedXgb"):
            raise ConfigError(
                f"{kind.__name__} takes each client's trees whole, as bytes, so they cannot be "
                "screened. A rule needs a model of arrays that have the same shapes at every node."
            )
