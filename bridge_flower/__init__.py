"""Byzantine-resilient decentralised learning for Flower."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bridge_flower.common import ConfigError
    from bridge_flower.flower.strategies import DGD, BridgeB, BridgeK, BridgeM, BridgeT
    from bridge_flower.runtime.simulate import simulate

# Each name is imported at first use, so that using a rule never loads Flower.
_HOMES = {
    "BridgeB": "flower.strategies",
    "BridgeK": "flower.strategies",
    "BridgeM": "flower.strategies",
    "BridgeT": "flower.strategies",
    "ConfigError": "common",
    "DGD": "flower.strategies",
    "simulate": "runtime.simulate",
}

__all__ = ["DGD", "BridgeB", "BridgeK", "BridgeM", "BridgeT", "ConfigError", "simulate"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
