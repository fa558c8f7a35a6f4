"""Byzantine-resilient decentralised learning for Flower."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bridge_flower import rules
from bridge_flower.common import ConfigError

if TYPE_CHECKING:
    from bridge_flower.flower.dropin.attack_mod import attack_mod
    from bridge_flower.flower.dropin.graph.bridge_mod import bridge_mod
    from bridge_flower.flower.dropin.graph.strategies import (
        DGD,
        Bridge,
        BridgeB,
        BridgeK,
        BridgeM,
        BridgeT,
    )
    from bridge_flower.flower.dropin.server.screened import Screened, ScreenedFedAvg
    from bridge_flower.lab.check.verdict import check
    from bridge_flower.runtime.results.saved_model import load_model
    from bridge_flower.runtime.simulate import simulate
    from bridge_flower.tasks.app.hook import poisoned
    from bridge_flower.tasks.app.trusted_module import Trusted
    from bridge_flower.tasks.repair.scanning import Scan, scan
    from bridge_flower.tasks.repair.unlearning import Repair, repair
    from bridge_flower.tasks.torch_task import TorchTask

# Each of these is imported at first use, so that using a rule never loads Flower.
_HOMES = {
    "Bridge": "flower.dropin.graph.strategies",
    "BridgeB": "flower.dropin.graph.strategies",
    "BridgeK": "flower.dropin.graph.strategies",
    "BridgeM": "flower.dropin.graph.strategies",
    "BridgeT": "flower.dropin.graph.strategies",
    "DGD": "flower.dropin.graph.strategies",
    "Repair": "tasks.repair.unlearning",
    "Scan": "tasks.repair.scanning",
    "Screened": "flower.dropin.server.screened",
    "ScreenedFedAvg": "flower.dropin.server.screened",
    "TorchTask": "tasks.torch_task",
    "Trusted": "tasks.app.trusted_module",
    "attack_mod": "flower.dropin.attack_mod",
    "bridge_mod": "flower.dropin.graph.bridge_mod",
    "load_model": "runtime.results.saved_model",
    "poisoned": "tasks.app.hook",
    "check": "lab.check.verdict",
    "repair": "tasks.repair.unlearning",
    "scan": "tasks.repair.scanning",
    "simulate": "runtime.simulate",
}

__all__ = [
    "DGD",
    "Bridge",
    "BridgeB",
    "BridgeK",
    "BridgeM",
    "BridgeT",
    "ConfigError",
    "Repair",
    "Scan",
    "Screened",
    "ScreenedFedAvg",
    "TorchTask",
    "Trusted",
    "attack_mod",
    "bridge_mod",
    "check",
    "load_model",
    "poisoned",
    "repair",
    "rules",
    "scan",
    "simulate",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
